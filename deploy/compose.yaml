# Paddock with PostgreSQL and an S3 server. In this folder:
#   for name in PADDOCK_API_KEY DATABASE_PASSWORD S3_SECRET; do
#     echo "$name=$(openssl rand -hex 32)"; done > .env
#   docker compose up
name: paddock

x-s3-credentials: &s3-credentials
  AWS_ACCESS_KEY_ID: paddock
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?see the top of compose.yaml}

services:
  paddock:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [serve, --host, 0.0.0.0, --api-key-file, /run/secrets/api-key]
    environment:
      <<: *s3-credentials
      PADDOCK_ARTIFACT_URL: s3://paddock/artifacts?endpoint=http://s3:8333
      PADDOCK_DATABASE_URL: postgresql://paddock@database/paddock
      PGPASSWORD: ${DATABASE_PASSWORD:?see the top of compose.yaml}
    secrets:
      - source: api-key
        uid: "1000"
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - home:/home/paddock
    depends_on:
      database:
        condition: service_healthy
      s3:
        condition: service_healthy
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:8000/health"]
    init: true
    restart: unless-stopped
    stop_grace_period: 40s

  database:
    image: postgres:17
    environment:
      POSTGRES_USER: paddock
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, paddock]
      interval: 2s
      retries: 30
    restart: unless-stopped

  s3:
    image: chrislusf/seaweedfs:4.18
    command: [server, -s3, -dir=/data, -master.telemetry=false]
    environment: *s3-credentials
    volumes:
      - artifacts:/data
    healthcheck:
      test: [CMD, wget, -qO-, "http://s3:8333/healthz"]
      interval: 2s
      retries: 60
    restart: unless-stopped

secrets:
  api-key:
    environment: PADDOCK_API_KEY

volumes:
  artifacts:
  database:
  home:
