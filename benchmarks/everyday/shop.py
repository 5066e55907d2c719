"""The back office of an online shop. Only the signatures and the docstrings matter here."""

from datetime import date
from typing import Literal


def search_products(query: str, max_price: float | None = None) -> str:
    """Search the catalogue for products.

    Args:
        query: The kind of product.
        max_price: Leave out products that cost more than this.
    """
    return f"Products matching {query}, up to {max_price}"


def track_order(order_id: str) -> str:
    """Find out where an order is and when it will arrive."""
    return f"{order_id} is on its way"


def cancel_order(order_id: str) -> str:
    """Cancel an order that has not shipped yet."""
    return f"Cancelled {order_id}"


def add_to_cart(sku: str, quantity: int = 1) -> str:
    """Put a product in the cart."""
    return f"Added {quantity} of {sku}"


def view_cart() -> str:
    """Show what is in the cart."""
    return "The cart is empty"


def set_shipping(order_id: str, method: Literal["standard", "express", "pickup"]) -> str:
    """Change the shipping method of an order."""
    return f"{order_id} goes by {method}"


def create_coupon(code: str, percent_off: int, expires: date | None = None) -> str:
    """Create a discount coupon.

    Args:
        code: What customers type at checkout.
        percent_off: The discount, from 1 to 100.
        expires: The last day on which it works.
    """
    return f"{code}: {percent_off}% off until {expires or 'further notice'}"


def convert_currency(amount: float, source: str, target: str) -> str:
    """Convert an amount of money between currencies.

    Args:
        amount: The amount to convert.
        source: ISO 4217 code of the currency to convert from.
        target: ISO 4217 code of the currency to convert to.
    """
    return f"{amount} {source} in {target}"


def check_stock(skus: list[str]) -> str:
    """Check how many units of some products are in the warehouse."""
    return f"Stock of {', '.join(skus)}"


def add_gift_note(order_id: str, note: str) -> str:
    """Attach a gift message to an order."""
    return f"{order_id}: {note}"
