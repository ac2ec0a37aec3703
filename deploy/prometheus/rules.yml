# The coordinator has already waited to be sure, so the alerts on incidents have no `for`.
groups:
  - name: hangwatch
    rules:
      - alert: TrainingJobHung
        expr: hangwatch_incident_open{kind=~"deadlock|stall"} == 1
        labels:
          severity: critical
        annotations:
          summary: "Job {{ $labels.job_id }} is hung: {{ $labels.kind }} ({{ $labels.cause }})"
          description: "Report: hangwatch incidents {{ $labels.incident }}"

      # A death's incident may open and close between two scrapes. Its job is listed for 5 minutes.
      - alert: TrainingJobFailed
        expr: hangwatch_job_state{state="failed"} == 1
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.job_id }} has failed"
          description: "Details: hangwatch status {{ $labels.job_id }}"

      - alert: TrainingJobRunningOutOfMemory
        expr: hangwatch_incident_open{kind="memory"} == 1
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.job_id }} will reach its memory limit within 30 minutes"
          description: "Report: hangwatch incidents {{ $labels.incident }}"

      - alert: TrainingJobNearsItsTimeout
        expr: hangwatch_incident_open{kind="timeout"} == 1
        labels:
          severity: warning
        annotations:
          summary: "Ranks of job {{ $labels.job_id }} have waited for nearly their group's timeout"
          description: "Report: hangwatch incidents {{ $labels.incident }}"

      - alert: TrainingJobOutOfSync
        expr: hangwatch_incident_open{kind="desync"} == 1
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.job_id }} runs on with wrong results ({{ $labels.cause }})"
          description: "Report: hangwatch incidents {{ $labels.incident }}"

      - alert: TrainingJobSlow
        expr: hangwatch_incident_open{kind="slow"} == 1
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.job_id }} keeps waiting for a slow rank ({{ $labels.cause }})"
          description: "Report: hangwatch incidents {{ $labels.incident }}"

      # Time that is lost with no one culprit opens no incident.
      - alert: TrainingJobLosesTime
        expr: hangwatch_job_lost_ratio > 0.3 unless on (job_id) hangwatch_incident_open
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "Job {{ $labels.job_id }} loses {{ $value | humanizePercentage }} of its time to waiting"
          description: "Where: hangwatch profile {{ $labels.job_id }}"

      - alert: HangwatchAgentSilent
        expr: hangwatch_job_silent_nodes > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value }} node(s) of job {{ $labels.job_id }} are not being watched"
          description: "Which: hangwatch status {{ $labels.job_id }}"

      - alert: HangwatchCannotSaveIncidents
        expr: hangwatch_unsaved_incidents > 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The coordinator at {{ $labels.instance }} cannot write to its state folder"
          description: "Its log gives the reason."

      - alert: HangwatchAlertsFailing
        expr: increase(hangwatch_alerts_total{outcome="failed"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The coordinator at {{ $labels.instance }} could not deliver an alert"
          description: "Its log gives the reason."

      - alert: HangwatchDown
        expr: up{job="hangwatch"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The coordinator at {{ $labels.instance }} cannot be scraped"
          description: "It is down or stuck, or it refuses the token. Hangs may go unreported."
