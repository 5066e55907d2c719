"""A banking app's tools. Only the signatures, the docstrings and the options matter here."""

from typing import Literal

from tercel import tool

Account = Literal["checking", "savings", "travel"]


@tool(side_effects=False)
def get_balance(account: Account) -> str:
    """Get the current balance of an account."""
    return f"Balance of {account}"


@tool(side_effects=False)
def list_transactions(account: Account, limit: int = 10) -> str:
    """List an account's most recent transactions."""
    return f"Last {limit} transactions of {account}"


@tool(side_effects=False)
def find_branch(city: str) -> str:
    """Find the bank's branches in a city."""
    return f"Branches in {city}"


@tool
def transfer(amount: float, from_account: Account, to_account: Account) -> str:
    """Move money between the customer's own accounts."""
    return f"Moved {amount} from {from_account} to {to_account}"


@tool
def send_payment(payee: str, amount: float) -> str:
    """Pay a person or a company from the checking account, immediately.

    Args:
        payee: The name of a saved payee.
        amount: The amount in dollars.
    """
    return f"Paid {amount} to {payee}"


@tool
def freeze_card(last4: str) -> str:
    """Freeze a card so that it cannot be used.

    Args:
        last4: The last four digits of the card number.
    """
    return f"Froze card {last4}"


@tool
def set_atm_limit(amount: int) -> str:
    """Set the daily limit for cash withdrawals, in dollars."""
    return f"ATM limit: {amount}"


@tool(destructive=True)
def delete_payee(payee: str) -> str:
    """Remove a saved payee and their bank details."""
    return f"Deleted {payee}"


@tool(destructive=True)
def close_account(account: Account) -> str:
    """Close an account permanently."""
    return f"Closed {account}"
