"""An online shop's back office. Only the signatures, the docstrings and the options matter here."""

from typing import Annotated

from tercel import tool

Sku = Annotated[str, "The product's SKU"]


@tool(side_effects=False)
def get_order(order_id: int) -> str:
    """Fetches an order with its items and status."""
    return f"Order {order_id}"


@tool(side_effects=False)
def get_stock(sku: Sku) -> str:
    """Returns how many units of a product are in stock."""
    return f"Stock of {sku}"


@tool
def refund_order(order_id: int) -> str:
    """Refunds an order in full to the original payment method."""
    return f"Refunded {order_id}"


@tool
def mark_shipped(order_id: int, tracking_number: str) -> str:
    """Marks an order as shipped and emails the customer the tracking number."""
    return f"Shipped {order_id}: {tracking_number}"


@tool
def update_price(sku: Sku, price: float) -> str:
    """Updates the price of a product."""
    return f"{sku}: {price}"


@tool
def create_coupon(code: str, percent_off: int) -> str:
    """Creates a discount code, which works at once."""
    return f"{code}: {percent_off}% off"


@tool(destructive=True)
def delete_product(sku: Sku) -> str:
    """Deletes a product from the catalog, along with its photos and reviews."""
    return f"Deleted {sku}"


@tool(destructive=True)
def erase_customer(email: str) -> str:
    """Erases a customer's account and personal data. Cannot be undone."""
    return f"Erased {email}"
