"""A help desk whose staff have words of their own, which no description here gives away."""

from typing import Literal

from tercel import tool

Priority = Literal["low", "normal", "high", "urgent"]
Team = Literal["network", "hardware", "accounts", "facilities"]


@tool(side_effects=False)
def get_ticket(ticket_id: int) -> str:
    """Show a ticket."""
    return f"Ticket {ticket_id}"


@tool(side_effects=False)
def list_tickets(team: Team) -> str:
    """List a team's open tickets."""
    return f"The open tickets of {team}"


@tool
def set_priority(ticket_id: int, priority: Priority) -> str:
    """Change a ticket's priority."""
    return f"Ticket {ticket_id} is {priority}"


@tool
def assign_ticket(ticket_id: int, team: Team) -> str:
    """Assign a ticket to a team."""
    return f"Ticket {ticket_id} is with {team}"


@tool
def hold_ticket(ticket_id: int) -> str:
    """Put a ticket on hold."""
    return f"Ticket {ticket_id} is on hold"


@tool
def remind_requester(ticket_id: int) -> str:
    """Send a reminder to whoever opened a ticket."""
    return f"A reminder of ticket {ticket_id} is sent"


@tool
def close_ticket(ticket_id: int) -> str:
    """Close a ticket."""
    return f"Ticket {ticket_id} is closed"
