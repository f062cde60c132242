# Alerts on RUN_DIR/status.prom. List this file under rule_files in prometheus.yml.
groups:
  - name: muond
    rules:
      # The offset must be longer than a step and a validation together.
      - alert: MuondStalled
        expr: >
          muond_step == muond_step offset 15m
          and ignoring (state) muond_state{state=~"waiting|starting|restoring|running|stopping"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} is stuck at step {{ $value }}"

      # The age must be well above the run's checkpoint.every_seconds.
      - alert: MuondCheckpointStale
        expr: >
          muond_state{state="running"} == 1
          unless ignoring (state) time() - muond_checkpoint_timestamp_seconds < 3600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has no checkpoint from the last hour"

      - alert: MuondSaveFailing
        expr: muond_save_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} cannot save; muonctl status says why"

      # A run that was preempted or killed, and has not come back.
      - alert: MuondGone
        expr: >
          time() - muond_status_timestamp_seconds > 1800
          unless ignoring (state) muond_state{state=~"finished|failed"} == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} has had no daemon for half an hour"

      - alert: MuondFailed
        expr: muond_state{state="failed"} == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has failed; muonctl status says why"
