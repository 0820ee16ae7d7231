# A loader waits for as long as a shard that it can reach gets on with preparing. One that the name
# leaves out is missing, and is waited for only until the loader's timeout.
- op: add
  path: /spec/publishNotReadyAddresses
  value: true
