#!/bin/sh
# Temporal takes connections a little before it can make a namespace. Safe to run again.
for _ in $(seq 60); do
  temporal operator namespace describe --namespace default > /dev/null 2>&1 && exit 0
  temporal operator namespace create --namespace default --retention 24h || sleep 2
done
exit 1
