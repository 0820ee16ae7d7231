# BATCHWIRE_TOKEN=... DATA=/path/to/dataset docker compose -f deploy/compose-shards.yaml up --build
# Trainers give all three addresses: ports 50051, 50061 and 50071.
name: batchwire-shards

x-server: &server
  build: ..
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # The server's buffers and workers get half of this.
  mem_limit: 4g
  restart: unless-stopped

x-environment: &environment
  BATCHWIRE_PATHS: ${BATCHWIRE_PATHS:-train=/data}
  BATCHWIRE_TOKEN: ${BATCHWIRE_TOKEN:?set it to a secret, such as the output of openssl rand -hex 32}

# Each shard lists all of the files, and reads only its own.
x-data: &data
  type: bind
  source: ${DATA:?set it to the absolute path of the folder to serve}
  target: /data
  read_only: true

# A socket port must be published under its own number, so each shard has another.
# Set PUBLISH=0.0.0.0 for trainers on other machines.
services:
  shard-0:
    <<: *server
    environment:
      <<: *environment
      BATCHWIRE_SHARD: 0/3
      BATCHWIRE_SOCKET_PORT: "50052"
    ports:
      - ${PUBLISH:-127.0.0.1}:50051:50051
      - ${PUBLISH:-127.0.0.1}:50052:50052
      - ${PUBLISH:-127.0.0.1}:8000:8000
    volumes: [*data, "cache-0:/cache"]

  shard-1:
    <<: *server
    environment:
      <<: *environment
      BATCHWIRE_SHARD: 1/3
      BATCHWIRE_SOCKET_PORT: "50062"
    ports:
      - ${PUBLISH:-127.0.0.1}:50061:50051
      - ${PUBLISH:-127.0.0.1}:50062:50062
      - ${PUBLISH:-127.0.0.1}:8001:8000
    volumes: [*data, "cache-1:/cache"]

  shard-2:
    <<: *server
    environment:
      <<: *environment
      BATCHWIRE_SHARD: 2/3
      BATCHWIRE_SOCKET_PORT: "50072"
    ports:
      - ${PUBLISH:-127.0.0.1}:50071:50051
      - ${PUBLISH:-127.0.0.1}:50072:50072
      - ${PUBLISH:-127.0.0.1}:8002:8000
    volumes: [*data, "cache-2:/cache"]

volumes:
  cache-0:
  cache-1:
  cache-2:
