"""An order service gives agents two of its own methods as tools. They run here, with this service's connections.

python examples/order_tools.py TEMPORAL_ADDRESS [PERDURE_URL]
"""

import asyncio
import sqlite3
import sys

from temporalio.client import Client
from temporalio.worker import Worker

from perdure.starter import ToolContext, WorkerTools, tool


class Orders:
    def __init__(self) -> None:
        self.database = sqlite3.connect(":memory:", check_same_thread=False)
        self.database.execute("CREATE TABLE orders (id TEXT, status TEXT, refund_key TEXT)")
        self.database.execute("INSERT INTO orders VALUES ('A-17', 'delivered', NULL)")

    @tool(idempotent=True)
    def order_status(self, order_id: str) -> str:
        """Look up an order's status.

        Args:
            order_id: As on the receipt, such as A-17.
        """
        found = self.database.execute("SELECT status FROM orders WHERE id = ?", [order_id]).fetchone()
        if not found:
            raise LookupError(f"There is no order {order_id}.")  # The model reads this.
        return found[0]

    @tool(requires_approval=True)
    async def refund_order(self, order_id: str, context: ToolContext) -> dict[str, bool]:
        """Refund an order that has been delivered."""
        change = "UPDATE orders SET status = 'refunded', refund_key = ? WHERE id = ? AND status = 'delivered'"
        return {"refunded": bool(self.database.execute(change, [context.idempotency_key, order_id]).rowcount)}


async def main(temporal_address: str, perdure_url: str = "http://127.0.0.1:8283") -> None:
    orders = Orders()
    tools = WorkerTools("orders", [orders.order_status, orders.refund_order])
    await tools.register(perdure_url)
    print("Give an agent tools=['order_status', 'refund_order'].", flush=True)
    await Worker(await Client.connect(temporal_address), task_queue="orders", activities=tools.activities).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
