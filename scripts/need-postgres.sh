# shellcheck shell=bash
# Sourced by the other scripts. Installs a Postgres server if there is none, and says so first.

has() { command -v "$1" >/dev/null; }

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

install_postgres() {
  echo "No Postgres server was found. Installing one with the system's package manager." >&2
  echo "To use your own instead, press Ctrl-C and set PG_BIN to the folder that holds its initdb." >&2
  if has apt-get; then
    as_root apt-get update -q
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -yq postgresql
  elif has dnf; then
    as_root dnf install -y postgresql-server postgresql-contrib
  elif has pacman; then
    as_root pacman -S --needed --noconfirm postgresql
  elif has apk; then
    as_root apk add postgresql postgresql-contrib
  elif has brew; then
    brew install postgresql@18
    PG_BIN="$(brew --prefix postgresql@18)/bin"
    export PG_BIN
  else
    echo "Found none of apt-get, dnf, pacman, apk and brew. Install Postgres 15 or later, then run this again." >&2
    exit 1
  fi
}

if [ -z "${PG_BIN:-}" ] && ! has initdb && ! compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null; then
  install_postgres
fi
