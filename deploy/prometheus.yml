# Name each server, or their proxy, but not both: a proxy repeats its servers' figures.
scrape_configs:
  - job_name: tailrace
    scrape_interval: 5s
    # One of the server's keys, in a file beside this one. Delete these two lines if it has none.
    authorization:
      credentials_file: tailrace-key
    static_configs:
      - targets: ["127.0.0.1:23333"]
