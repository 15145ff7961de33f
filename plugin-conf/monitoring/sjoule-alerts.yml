# Prometheus alert rules for `sjoule metrics`. Name this file under rule_files in prometheus.yml.
groups:
  - name: sjoule
    rules:
      - alert: SjouleMeterFailing
        expr: sjoule_meter_up == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The meter {{ $labels.meter }} on {{ $labels.instance }} is failing"
          description: "Run `sjoule doctor` on that node for the cause and the remedy."

      - alert: SjouleMeterPartial
        expr: sjoule_node_meter_partial == 1
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "Only a part of {{ $labels.instance }} has meters"
          description: "Its jobs are charged too little. `sjoule probe` on that node says why no meter covers all of it."

      # If EnergyIPMIFrequency is above 600, raise this limit to twice its value.
      - alert: SjouleMeterSilent
        expr: sjoule_node_reading_age_seconds > 600 and sjoule_sampler_up == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has had no reading for {{ $value | humanizeDuration }}"
          description: "Its energy is being estimated. Run `sjoule doctor` on that node."

      - alert: SjouleNoMeter
        expr: sjoule_sampler_up == 1 unless ignoring (meter) sjoule_node_meter_info
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has no working meter"
          description: "Its jobs get no energy. Run `sjoule doctor` on that node."

      - alert: SjouleSamplerDown
        expr: sjoule_sampler_up == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The meters of {{ $labels.instance }} are not being read"
          description: "slurmd is down on that node, or has not loaded the plugin."

      # It ends a day after a node's last scrape, so that a node that was retired does not alert for ever.
      - alert: SjouleNodeSilent
        expr: last_over_time(sjoule_sampler_up[1d]) unless sjoule_sampler_up
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} sends no energy metrics"
          description: "The node or its sjoule-metrics service is down."

      # The gauge, so that estimates that a counter has since replaced do not count.
      - alert: SjouleMuchEstimated
        expr: delta(sjoule_node_estimated_energy_joules[1h]) / increase(sjoule_node_energy_joules_total[1h]) > 0.05
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of the last hour's energy of {{ $labels.instance }} is estimated"
          description: "Its meter has gaps. Run `sjoule doctor` on that node."

      # Put the limit of your own machine room in place of these 400 kW, and copy the rule if you have several rooms.
      - alert: SjouleClusterPowerHigh
        expr: sum(avg_over_time(sjoule_node_power_watts[15m])) > 400e3
        labels:
          severity: warning
        annotations:
          summary: "The cluster drew {{ $value | humanize }}W in the last quarter of an hour"
          description: "`sjoule nodes --limit` shows when it was above the limit, and the jobs that drew the most."
