# PostgreSQL → Debezium → Kafka → weir → ClickHouse, with a dashboard at http://localhost:3000.
# It is for trying weir: the passwords are public, and the ports are open only on loopback.
name: weir

x-health: &health
  interval: 5s
  timeout: 20s
  retries: 5
  start_period: 2m

services:
  postgres:
    image: &postgres postgres:18.6
    command: [postgres, -c, wal_level=logical]
    environment:
      POSTGRES_DB: shop
      POSTGRES_PASSWORD: example
    ports: ['127.0.0.1:5432:5432']
    volumes:
      - postgres:/var/lib/postgresql
      - ./stack/tables.sql:/docker-entrypoint-initdb.d/tables.sql:ro
    healthcheck:
      <<: *health
      # Over TCP, which stays closed until the tables are made.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=postgres]

  kafka:
    image: apache/kafka:4.3.1
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_LOG_DIRS: /var/lib/kafka/data
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      <<: *health
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, 'kafka:9092', --list]
      interval: 15s

  debezium:
    image: &debezium quay.io/debezium/connect:3.6.1.Final
    depends_on:
      kafka: {condition: service_healthy}
      postgres: {condition: service_healthy}
    environment:
      BOOTSTRAP_SERVERS: kafka:9092
      GROUP_ID: connect
      CONFIG_STORAGE_TOPIC: connect-configs
      OFFSET_STORAGE_TOPIC: connect-offsets
      STATUS_STORAGE_TOPIC: connect-statuses
    healthcheck:
      <<: *health
      test: [CMD, curl, --fail, --silent, 'http://debezium:8083/connectors']

  # Registers the connector and exits. A PUT may be repeated.
  connector:
    image: *debezium
    depends_on:
      debezium: {condition: service_healthy}
    entrypoint: [curl, --fail-with-body, --silent, --show-error, --retry, '10', --retry-all-errors]
    command:
      - --request
      - PUT
      - --header
      - 'Content-Type: application/json'
      - --data
      - '@/connector.json'
      - http://debezium:8083/connectors/shop/config
    volumes:
      - ./stack/connector.json:/connector.json:ro

  traffic:
    image: *postgres
    depends_on:
      connector: {condition: service_completed_successfully}
    init: true
    entrypoint: [sh, -c, 'while sleep 1; do psql --quiet --file=/traffic.sql; done']
    environment:
      PGHOST: postgres
      PGDATABASE: shop
      PGUSER: postgres
      PGPASSWORD: example
    volumes:
      - ./stack/traffic.sql:/traffic.sql:ro

  clickhouse:
    image: clickhouse/clickhouse-server:26.11
    environment:
      CLICKHOUSE_DB: shop
      CLICKHOUSE_USER: weir
      CLICKHOUSE_PASSWORD_FILE: /run/secrets/clickhouse-password
    secrets: [clickhouse-password]
    ports: ['127.0.0.1:8123:8123']
    volumes:
      - clickhouse:/var/lib/clickhouse
    ulimits:
      nofile: 262144
    stop_grace_period: 1m
    healthcheck:
      <<: *health
      # By name, because the server that creates the database listens only on loopback.
      test: [CMD, wget, --quiet, --spider, 'http://clickhouse:8123/ping']

  weir:
    build:
      context: ..
      dockerfile: docker/Dockerfile
    # Compose also stops weir before these.
    depends_on:
      kafka: {condition: service_healthy}
      clickhouse: {condition: service_healthy}
    environment:
      WEIR_KAFKA_BROKERS: 'kafka:9092'
      WEIR_TOPICS: '^shop\.'
      WEIR_GROUP: 'weir-shop'
      WEIR_FORMAT: 'debezium'
      WEIR_CLICKHOUSE_URL: 'http://clickhouse:8123'
      WEIR_CLICKHOUSE_USER: 'weir'
      WEIR_CLICKHOUSE_PASSWORD_FILE: '/run/secrets/clickhouse-password'
      WEIR_CLICKHOUSE_DATABASE: 'shop'
      WEIR_TABLE: '{table}'
      WEIR_CREATE_TABLES: 'true'
      WEIR_MEMORY_LIMIT: '256MiB'
    secrets: [clickhouse-password]
    ports: ['127.0.0.1:9464:9464']
    mem_limit: 384m
    read_only: true
    cap_drop: [ALL]
    restart: on-failure
    # weir takes up to 20 s to store what it has read.
    stop_grace_period: 30s

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ['127.0.0.1:9090:9090']
    volumes:
      - ./stack/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../grafana/alerts.yml:/etc/prometheus/alerts.yml:ro
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, --spider, 'http://127.0.0.1:9090/-/ready']

  grafana:
    image: grafana/grafana:11.6.0
    depends_on:
      prometheus: {condition: service_healthy}
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: 'true'
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/weir.json
    ports: ['127.0.0.1:3000:3000']
    volumes:
      - ../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana/dashboards:/var/lib/grafana/dashboards:ro

secrets:
  clickhouse-password:
    file: ./stack/clickhouse-password

volumes:
  clickhouse:
  kafka:
  postgres:
