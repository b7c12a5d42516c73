# Written by fedsift, from the definition that `fedsift deploy up` runs.
#   docker compose run --build --rm submit    # starts all, and ends with the run's status
#   docker compose down
services:
  superlink:
    build: ./image
    command:
    - flower-superlink
    - --host=0.0.0.0
    - --port=8000
    - --ssl-ca-certfile=/server/keys/ca.pem
    - --ssl-certfile=/server/keys/server.pem
    - --ssl-keyfile=/server/keys/server.key
    - --enable-supernode-auth
    - --disable-runtime-dependency-installation
    environment:
      FLWR_DISABLE_UPDATE_CHECK: '1'
      FLWR_LOG_LEVEL: WARNING
      FLWR_TELEMETRY_ENABLED: '0'
      PYTHONUNBUFFERED: '1'
    init: true
    cap_drop:
    - ALL
    networks:
    - control
    restart: unless-stopped
    user: ${FEDSIFT_USER:-1000:1000}
    volumes:
    - type: bind
      source: ./server/runs
      target: /server/runs
      read_only: false
    - type: bind
      source: ./server/keys
      target: /server/keys
      read_only: true
    - type: bind
      source: ./server/run.toml
      target: /server/run.toml
      read_only: true
    healthcheck:
      test:
      - CMD
      - python
      - -c
      - __import__('socket').create_connection(('127.0.0.1',8000),3)
      interval: 5s
      timeout: 5s
      retries: 3
      start_period: 120s
  gate:
    build: ./image
    command:
    - fedsift
    - deploy
    - gate
    - --host=0.0.0.0
    - --port=9092
    - --link=superlink:8000
    - --keys=/server/keys
    environment:
      FLWR_DISABLE_UPDATE_CHECK: '1'
      FLWR_LOG_LEVEL: WARNING
      FLWR_TELEMETRY_ENABLED: '0'
      PYTHONUNBUFFERED: '1'
    init: true
    cap_drop:
    - ALL
    networks:
    - control
    - sites
    restart: unless-stopped
    user: ${FEDSIFT_USER:-1000:1000}
    volumes:
    - type: bind
      source: ./server/keys
      target: /server/keys
      read_only: true
    depends_on:
      superlink:
        condition: service_healthy
    healthcheck:
      test:
      - CMD
      - python
      - -c
      - __import__('socket').create_connection(('127.0.0.1',9092),3)
      interval: 5s
      timeout: 5s
      retries: 3
      start_period: 120s
    ports:
    - 127.0.0.1:9092:9092
  site-0-north:
    build: ./image
    command:
    - fedsift
    - deploy
    - site
    - --name=north
    - --gate=gate:9092
    - --data=/data/north.csv
    - --folder=/site
    - --port=9094
    - --require=data.label=label
    - --require=privacy.level=auto
    - --require=privacy.least-rows=3
    - --require=privacy.least-sites=2
    - --keys=/site/keys
    environment:
      FLWR_DISABLE_UPDATE_CHECK: '1'
      FLWR_LOG_LEVEL: WARNING
      FLWR_TELEMETRY_ENABLED: '0'
      PYTHONUNBUFFERED: '1'
    init: true
    cap_drop:
    - ALL
    networks:
    - sites
    restart: unless-stopped
    user: ${FEDSIFT_USER:-1000:1000}
    volumes:
    - type: bind
      source: @ROOT@/rows/north.csv
      target: /data/north.csv
      read_only: true
    - type: bind
      source: ./sites/north
      target: /site
      read_only: false
    depends_on:
      gate:
        condition: service_healthy
    healthcheck:
      test:
      - CMD
      - python
      - -c
      - __import__('socket').create_connection(('127.0.0.1',9094),3)
      interval: 5s
      timeout: 5s
      retries: 3
      start_period: 120s
  site-1-south:
    build: ./image
    command:
    - fedsift
    - deploy
    - site
    - --name=south
    - --gate=gate:9092
    - --data=/data/south.csv
    - --folder=/site
    - --port=9094
    - --require=data.label=label
    - --require=privacy.level=auto
    - --require=privacy.least-rows=3
    - --require=privacy.least-sites=2
    - --keys=/site/keys
    environment:
      FLWR_DISABLE_UPDATE_CHECK: '1'
      FLWR_LOG_LEVEL: WARNING
      FLWR_TELEMETRY_ENABLED: '0'
      PYTHONUNBUFFERED: '1'
    init: true
    cap_drop:
    - ALL
    networks:
    - sites
    restart: unless-stopped
    user: ${FEDSIFT_USER:-1000:1000}
    volumes:
    - type: bind
      source: @ROOT@/rows/south.csv
      target: /data/south.csv
      read_only: true
    - type: bind
      source: ./sites/south
      target: /site
      read_only: false
    depends_on:
      gate:
        condition: service_healthy
    healthcheck:
      test:
      - CMD
      - python
      - -c
      - __import__('socket').create_connection(('127.0.0.1',9094),3)
      interval: 5s
      timeout: 5s
      retries: 3
      start_period: 120s
  site-2-west:
    build: ./image
    command:
    - fedsift
    - deploy
    - site
    - --name=west
    - --gate=gate:9092
    - --data=/data/west.csv
    - --folder=/site
    - --port=9094
    - --require=data.label=label
    - --require=privacy.level=auto
    - --require=privacy.least-rows=3
    - --require=privacy.least-sites=2
    - --keys=/site/keys
    environment:
      FLWR_DISABLE_UPDATE_CHECK: '1'
      FLWR_LOG_LEVEL: WARNING
      FLWR_TELEMETRY_ENABLED: '0'
      PYTHONUNBUFFERED: '1'
    init: true
    cap_drop:
    - ALL
    networks:
    - sites
    restart: unless-stopped
    user: ${FEDSIFT_USER:-1000:1000}
    volumes:
    - type: bind
      source: @ROOT@/rows/west.csv
      target: /data/west.csv
      read_only: true
    - type: bind
      source: ./sites/west
      target: /site
      read_only: false
    depends_on:
      gate:
        condition: service_healthy
    healthcheck:
      test:
      - CMD
      - python
      - -c
      - __import__('socket').create_connection(('127.0.0.1',9094),3)
      interval: 5s
      timeout: 5s
      retries: 3
      start_period: 120s
  submit:
    build: ./image
    command:
    - fedsift
    - deploy
    - submit
    - --link=superlink:8000
    - --keys=/server/keys
    - --runs=/server/runs
    - config=/server/run.toml
    - --run=${FEDSIFT_RUN:-main}
    - --resume
    environment:
      FLWR_DISABLE_UPDATE_CHECK: '1'
      FLWR_LOG_LEVEL: WARNING
      FLWR_TELEMETRY_ENABLED: '0'
      PYTHONUNBUFFERED: '1'
    init: true
    cap_drop:
    - ALL
    networks:
    - control
    restart: 'no'
    user: ${FEDSIFT_USER:-1000:1000}
    volumes:
    - type: bind
      source: ./server/runs
      target: /server/runs
      read_only: true
    - type: bind
      source: ./server/keys
      target: /server/keys
      read_only: true
    depends_on:
      superlink:
        condition: service_healthy
      gate:
        condition: service_started
      site-0-north:
        condition: service_started
      site-1-south:
        condition: service_started
      site-2-west:
        condition: service_started
networks:
  control: {}
  sites: {}
