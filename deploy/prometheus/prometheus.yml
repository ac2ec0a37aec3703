# Scrapes `hangwatch-coordinator --http 0.0.0.0:7472`. Paths are relative to this file.
global:
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: hangwatch
    scrape_interval: 15s
    # The two files are copies of those in the coordinator's state folder.
    authorization:
      credentials_file: read-token
    # `--http :7472` serves only its own machine, without TLS. For that, make this `http`, and
    # delete `tls_config`.
    scheme: https
    tls_config:
      ca_file: https-cert.pem
      # The certificate has this name wherever the coordinator runs. With --tls-cert, delete it.
      server_name: hangwatch
    static_configs:
      - targets: ["127.0.0.1:7472"]
