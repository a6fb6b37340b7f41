#!/bin/sh
# Creates or upgrades Temporal's two databases. Safe to run again.
set -eu

prepare() {
  tool="temporal-sql-tool --plugin postgres12 --endpoint postgres --port 5432 --user perdure --database $1"
  versions="/etc/temporal/schema/postgresql/v12/$2/versioned"
  $tool update-schema --schema-dir "$versions" && return
  $tool create-database
  $tool setup-schema --version 0.0
  $tool update-schema --schema-dir "$versions"
}

prepare temporal temporal
prepare temporal_visibility visibility
