# Scrapes `hangwatch-coordinator --http :7472`. Paths are relative to this file.
global:
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  - job_name: hangwatch
    scrape_interval: 15s
    authorization:
      # A copy of the file of this name in the coordinator's state folder.
      credentials_file: read-token
    # With --tls-cert and --tls-key:
    # scheme: https
    # tls_config: {ca_file: ca.pem}
    static_configs:
      - targets: ["127.0.0.1:7472"]
