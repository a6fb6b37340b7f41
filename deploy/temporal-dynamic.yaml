# Lets a worker start the activity that it has just scheduled, which saves each step a trip.
system.enableActivityEagerExecution:
  - value: true
# At the default of 20, latencies come in steps of 50 ms.
history.transferProcessorMaxPollRPS:
  - value: 1000
