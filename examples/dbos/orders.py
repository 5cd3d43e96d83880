"""An ordinary DBOS application, whose workflows the router spreads over its shards.

With scripts/demo running:

    pip install dbos
    python examples/dbos/orders.py [SYSTEM_DATABASE_URL]
"""

import sys

from dbos import DBOS

DEMO_URL = "postgresql://postgres:demo@127.0.0.1:6432/demo"
ORDERS = 100


@DBOS.step()
def charge(order: int) -> int:
    return 10 * order


@DBOS.step()
def print_label(order: int) -> str:
    return f"label-{order}"


@DBOS.workflow()
def ship(order: int) -> str:
    return print_label(order)


@DBOS.workflow()
def fulfil(order: int) -> int:
    amount = charge(order)
    ship(order)
    return amount


def main(url: str) -> None:
    DBOS(config={"name": "orders", "system_database_url": url, "log_level": "WARNING"})
    DBOS.launch()
    queue = DBOS.register_queue("orders", worker_concurrency=20, polling_interval_sec=0.1)
    handles = [queue.enqueue(fulfil, order) for order in range(ORDERS)]
    total = sum(handle.get_result() for handle in handles)
    DBOS.destroy()
    print(f"Fulfilled {ORDERS} orders worth {total}. `shardwire status` shows their rows on each shard.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else DEMO_URL)
