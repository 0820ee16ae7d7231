# BATCHWIRE_TOKEN=... DATA=/path/to/dataset docker compose -f deploy/compose.yaml up --build
name: batchwire

services:
  batchwire:
    image: batchwire
    build: ..
    environment:
      BATCHWIRE_PATHS: ${BATCHWIRE_PATHS:-train=/data}
      BATCHWIRE_TOKEN: ${BATCHWIRE_TOKEN:?set it to a secret, such as the output of openssl rand -hex 32}
      # Faster than gRPC from other machines. It must be published under the same number.
      BATCHWIRE_SOCKET_PORT: "50052"
    ports:
      # Set PUBLISH=0.0.0.0 for trainers on other machines.
      - ${PUBLISH:-127.0.0.1}:50051:50051
      - ${PUBLISH:-127.0.0.1}:50052:50052
      - ${PUBLISH:-127.0.0.1}:8000:8000
    volumes:
      - type: bind
        source: ${DATA:?set it to the absolute path of the folder to serve}
        target: /data
        read_only: true
      - type: volume
        source: cache
        target: /cache
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # The server's buffers and workers get half of this.
    mem_limit: 4g
    restart: unless-stopped

volumes:
  cache:
