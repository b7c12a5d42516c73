# Written by fedsift, from the definition that `fedsift deploy up` runs.
#   docker compose run --build --rm submit    # starts all, and ends with the run's status
#   docker compose down
services:
  superlink:
    build:
      context: .
      args:
        BASE_IMAGE: null
        TORCH_INDEX: null
        PIP_INDEX_URL: null
    environment:
      FLWR_DISABLE_UPDATE_CHECK: '1'
      FLWR_LOG_LEVEL: WARNING
      FLWR_TELEMETRY_ENABLED: '0'
      PYTHONUNBUFFERED: '1'
    init: true
    cap_drop:
    - ALL
    command:
    - fedsift
    - deploy
    - superlink
    - --host=0.0.0.0
    - --port=8000
    - --insecure
    networks:
    - control
    restart: unless-stopped
    volumes:
    - runs:/server/runs
    healthcheck:
      test:
      - CMD
      - python
      - -I
      - -S
      - -c
      - __import__('socket').create_connection(('127.0.0.1',8000),3)
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 120s
  gate:
    build:
      context: .
      args:
        BASE_IMAGE: null
        TORCH_INDEX: null
        PIP_INDEX_URL: null
    environment:
      FLWR_DISABLE_UPDATE_CHECK: '1'
      FLWR_LOG_LEVEL: WARNING
      FLWR_TELEMETRY_ENABLED: '0'
      PYTHONUNBUFFERED: '1'
    init: true
    cap_drop:
    - ALL
    command:
    - fedsift
    - deploy
    - gate
    - --host=0.0.0.0
    - --port=9092
    - --link=superlink:8000
    - --insecure
    networks:
    - control
    - sites
    restart: unless-stopped
    depends_on:
    - superlink
    healthcheck:
      test:
      - CMD
      - python
      - -I
      - -S
      - -c
      - __import__('socket').create_connection(('127.0.0.1',9092),3)
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 120s
  site-0:
    build:
      context: .
      args:
        BASE_IMAGE: null
        TORCH_INDEX: null
        PIP_INDEX_URL: null
    environment:
      FLWR_DISABLE_UPDATE_CHECK: '1'
      FLWR_LOG_LEVEL: WARNING
      FLWR_TELEMETRY_ENABLED: '0'
      PYTHONUNBUFFERED: '1'
    init: true
    cap_drop:
    - ALL
    command:
    - fedsift
    - deploy
    - site
    - --name=site-0
    - --gate=gate:9092
    - --data=/data
    - --folder=/site
    - --port=9094
    - --insecure
    - --demo
    networks:
    - sites
    restart: unless-stopped
    volumes:
    - site-0-state:/site
    - site-0-data:/data
    depends_on:
    - gate
    healthcheck:
      test:
      - CMD
      - python
      - -I
      - -S
      - -c
      - __import__('socket').create_connection(('127.0.0.1',9094),3)
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 120s
  site-1:
    build:
      context: .
      args:
        BASE_IMAGE: null
        TORCH_INDEX: null
        PIP_INDEX_URL: null
    environment:
      FLWR_DISABLE_UPDATE_CHECK: '1'
      FLWR_LOG_LEVEL: WARNING
      FLWR_TELEMETRY_ENABLED: '0'
      PYTHONUNBUFFERED: '1'
    init: true
    cap_drop:
    - ALL
    command:
    - fedsift
    - deploy
    - site
    - --name=site-1
    - --gate=gate:9092
    - --data=/data
    - --folder=/site
    - --port=9094
    - --insecure
    - --demo
    networks:
    - sites
    restart: unless-stopped
    volumes:
    - site-1-state:/site
    - site-1-data:/data
    depends_on:
    - gate
    healthcheck:
      test:
      - CMD
      - python
      - -I
      - -S
      - -c
      - __import__('socket').create_connection(('127.0.0.1',9094),3)
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 120s
  site-2:
    build:
      context: .
      args:
        BASE_IMAGE: null
        TORCH_INDEX: null
        PIP_INDEX_URL: null
    environment:
      FLWR_DISABLE_UPDATE_CHECK: '1'
      FLWR_LOG_LEVEL: WARNING
      FLWR_TELEMETRY_ENABLED: '0'
      PYTHONUNBUFFERED: '1'
    init: true
    cap_drop:
    - ALL
    command:
    - fedsift
    - deploy
    - site
    - --name=site-2
    - --gate=gate:9092
    - --data=/data
    - --folder=/site
    - --port=9094
    - --insecure
    - --demo
    networks:
    - sites
    restart: unless-stopped
    volumes:
    - site-2-state:/site
    - site-2-data:/data
    depends_on:
    - gate
    healthcheck:
      test:
      - CMD
      - python
      - -I
      - -S
      - -c
      - __import__('socket').create_connection(('127.0.0.1',9094),3)
      interval: 10s
      timeout: 5s
      retries: 3
      start_period: 120s
  submit:
    build:
      context: .
      args:
        BASE_IMAGE: null
        TORCH_INDEX: null
        PIP_INDEX_URL: null
    environment:
      FLWR_DISABLE_UPDATE_CHECK: '1'
      FLWR_LOG_LEVEL: WARNING
      FLWR_TELEMETRY_ENABLED: '0'
      PYTHONUNBUFFERED: '1'
    init: true
    cap_drop:
    - ALL
    command:
    - fedsift
    - deploy
    - submit
    - --link=superlink:8000
    - --insecure
    - --runs=/server/runs
    - data.path=sites:*
    - sites.names=site-0,site-1,site-2
    - data.label=digit
    - noise.kind=symmetric
    - audit.judge=model
    - privacy.level=auto
    - --run=${FEDSIFT_RUN:-main}
    - --resume
    networks:
    - control
    restart: 'no'
    volumes:
    - runs:/server/runs:ro
    depends_on:
    - superlink
    - gate
    - site-0
    - site-1
    - site-2
networks:
  control: {}
  sites: {}
volumes:
  runs: {}
  site-0-state: {}
  site-0-data: {}
  site-1-state: {}
  site-1-data: {}
  site-2-state: {}
  site-2-data: {}
