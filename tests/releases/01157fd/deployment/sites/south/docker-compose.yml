# Written by fedsift. Start the site with: docker compose up --build --detach
services:
  site-0-south:
    build: ./image
    command:
    - fedsift
    - deploy
    - site
    - --name=south
    - --gate=127.0.0.1:9092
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
      source: ./.
      target: /site
      read_only: false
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
networks:
  sites: {}
