# docs/operations.md says how to start this, and what has not been tried.
name: perdure

x-perdure: &perdure
  build: .
  init: true
  env_file:
    - path: .env # Providers' keys, and any other setting.
      required: false
  environment:
    PERDURE_DATABASE_URL: postgresql://perdure@postgres/perdure
    PGPASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    PERDURE_TEMPORAL_ADDRESS: temporal:7233
    PERDURE_TEMPORAL_UI_URL: http://127.0.0.1:8233
    PERDURE_API_KEY: ${PERDURE_API_KEY:?set it in .env}
    PERDURE_SECRET_KEY: ${PERDURE_SECRET_KEY:?set it in .env}
  volumes:
    - cache:/var/cache/perdure
  stop_grace_period: ${STOP_GRACE_SECONDS:-220}s # Keep it above the longest tool. An idle process stops at once.
  # The sandbox of Python tools makes namespaces and mounts its own /proc, which Docker's defaults forbid.
  security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined, no-new-privileges=true]
  cap_drop: [ALL]
  restart: unless-stopped
  depends_on:
    migrate: { condition: service_completed_successfully }
    temporal-namespace: { condition: service_completed_successfully }

services:
  api:
    <<: *perdure
    command: [api, --host, 0.0.0.0]
    ports: ["127.0.0.1:8283:8283"]

  worker:
    <<: *perdure
    command: [worker, --host, 0.0.0.0, --port, "8283"]
    deploy: { replicas: 2 }

  migrate:
    <<: *perdure
    command: [migrate]
    restart: "no"
    healthcheck: { disable: true }
    depends_on:
      postgres: { condition: service_healthy }

  postgres:
    image: pgvector/pgvector:0.8.7-pg18-trixie
    command: [postgres, --max_connections=300, --shared_buffers=512MB, --log_error_verbosity=terse]
    shm_size: 1gb # For building vector indexes.
    environment:
      POSTGRES_USER: perdure
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - postgres:/var/lib/postgresql
    restart: unless-stopped
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=perdure]
      interval: 5s
      start_period: 60s

  temporal-schema:
    image: temporalio/admin-tools:1.31.0
    entrypoint: [sh, /deploy/temporal-schema.sh]
    environment:
      SQL_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    volumes:
      - ./deploy:/deploy:ro
    depends_on:
      postgres: { condition: service_healthy }

  temporal:
    image: temporalio/server:1.31.0
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: perdure
      POSTGRES_PWD: ${POSTGRES_PASSWORD:?set it in .env}
      BIND_ON_IP: 0.0.0.0
      DYNAMIC_CONFIG_FILE_PATH: /deploy/temporal-dynamic.yaml
      TEMPORAL_VERSION_CHECK_DISABLED: "1"
    volumes:
      - ./deploy:/deploy:ro
    ports: ["127.0.0.1:7233:7233"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "7233"]
      interval: 5s
      start_period: 60s
    depends_on:
      temporal-schema: { condition: service_completed_successfully }

  temporal-namespace:
    image: temporalio/admin-tools:1.31.0
    entrypoint: [sh, /deploy/temporal-namespace.sh]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    volumes:
      - ./deploy:/deploy:ro
    depends_on:
      temporal: { condition: service_healthy }

  temporal-ui:
    image: temporalio/ui:2.49.1
    environment:
      TEMPORAL_ADDRESS: temporal:7233
      TEMPORAL_DISABLE_NEWS_FETCH: "true"
    ports: ["127.0.0.1:8233:8080"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, nc, -z, 127.0.0.1, "8080"]
      interval: 10s
    depends_on:
      temporal: { condition: service_healthy }

volumes:
  cache:
  postgres:
