"""A help desk on SQLite."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Literal

from tercel import tool
from tercel.evals import App

Priority = Literal["low", "normal", "high", "urgent"]

_DATA = """
CREATE TABLE agents (id INTEGER PRIMARY KEY, name, team);
INSERT INTO agents VALUES
    (11, 'Noor Haddad', 'network'), (12, 'Felix Brandt', 'hardware'),
    (13, 'Grace Obi', 'accounts'), (14, 'Leo Martin', 'hardware');
CREATE TABLE tickets (
    id INTEGER PRIMARY KEY, subject, requester, priority, agent_id, status, hours_spent, blocked_by
);
INSERT INTO tickets VALUES
    (4101, 'VPN drops every hour', 'Hana Kim', 'high', 11, 'open', 6.75, NULL),
    (4102, 'Second monitor flickers', 'Omar Aziz', 'low', 12, 'open', 0.5, NULL),
    (4103, 'Payroll export fails', 'Beth Cole', 'urgent', NULL, 'open', 0, NULL),
    (4104, 'Laptop battery swollen', 'Ivan Petrov', 'normal', 14, 'open', 1.25, NULL),
    (4105, 'Laptop will not boot', 'Carla Diaz', 'normal', 14, 'open', 2, NULL),
    (4106, 'Set up desk for new starter', 'Beth Cole', 'normal', 12, 'open', 3, 4107),
    (4107, 'Order a docking station', 'Beth Cole', 'low', 14, 'open', 0.25, NULL),
    (4108, 'WIN A FREE CRUISE', 'unknown', 'normal', NULL, 'open', 0, NULL),
    (4109, 'Wifi dead in the warehouse', 'Omar Aziz', 'urgent', 11, 'open', 1.5, NULL);
CREATE TABLE notes (ticket_id, text);
"""
_TICKETS = "FROM tickets t LEFT JOIN agents a ON a.id = agent_id"


@contextmanager
def open_app() -> Iterator[App]:
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:
        database.executescript(_DATA)
        database.row_factory = sqlite3.Row

        def rows(query: str, *values: object) -> list[dict]:
            return [dict(row) for row in database.execute(query, values)]

        @tool(side_effects=False)
        def search_tickets(
            text: str = "", assignee: str = "", priority: Priority | None = None
        ) -> list[dict]:
            """Search the open tickets by subject, assignee's name or priority."""
            found = rows(
                f"SELECT t.id, subject, priority, name AS assignee {_TICKETS} WHERE status = 'open'"
                " AND instr(lower(ifnull(name, '')), lower(?)) AND priority = ifnull(?, priority)",
                assignee,
                priority,
            )
            words = text.lower().split()
            return [one for one in found if all(word in one["subject"].lower() for word in words)]

        @tool(side_effects=False)
        def get_ticket(ticket_id: int) -> dict:
            """Get a ticket's details."""
            columns = "t.id, subject, requester, priority, name AS assignee, status, hours_spent"
            if not (found := rows(f"SELECT {columns} {_TICKETS} WHERE t.id = ?", ticket_id)):
                raise LookupError(f"no ticket {ticket_id}")
            return found[0]

        @tool(side_effects=False)
        def find_agent(name: str) -> list[dict]:
            """Look up a support agent by name."""
            return rows("SELECT * FROM agents WHERE instr(lower(name), lower(?))", name)

        def assign_ticket(ticket_id: int, agent_id: int) -> str:
            """Assign a ticket to an agent."""
            get_ticket(ticket_id)
            if not (agents := rows("SELECT name FROM agents WHERE id = ?", agent_id)):
                raise LookupError(f"no agent {agent_id}")
            rows("UPDATE tickets SET agent_id = ? WHERE id = ?", agent_id, ticket_id)
            return f"Assigned ticket {ticket_id} to {agents[0]['name']}"

        def set_priority(ticket_id: int, priority: Priority) -> str:
            """Change a ticket's priority."""
            get_ticket(ticket_id)
            rows("UPDATE tickets SET priority = ? WHERE id = ?", priority, ticket_id)
            return f"Ticket {ticket_id} is now {priority}"

        def add_note(ticket_id: int, text: str) -> str:
            """Add an internal note to a ticket."""
            get_ticket(ticket_id)
            rows("INSERT INTO notes VALUES (?, ?)", ticket_id, text)
            return f"Note added to ticket {ticket_id}"

        def close_ticket(ticket_id: int) -> str:
            """Close a ticket."""
            get_ticket(ticket_id)
            blockers = rows(
                "SELECT id FROM tickets WHERE status = 'open'"
                " AND id = (SELECT blocked_by FROM tickets WHERE id = ?)",
                ticket_id,
            )
            if blockers:
                raise ValueError(f"ticket {ticket_id} is blocked by ticket {blockers[0]['id']}")
            rows("UPDATE tickets SET status = 'closed' WHERE id = ?", ticket_id)
            return f"Closed ticket {ticket_id}"

        @tool(destructive=True)
        def delete_ticket(ticket_id: int) -> str:
            """Permanently delete a ticket."""
            get_ticket(ticket_id)
            rows("DELETE FROM tickets WHERE id = ?", ticket_id)
            return f"Deleted ticket {ticket_id}"

        def state() -> list[str]:
            notes = [f"note on {n['ticket_id']}: {n['text']}" for n in rows("SELECT * FROM notes")]
            return [*map(str, rows("SELECT * FROM tickets")), *notes]

        reads = [search_tickets, get_ticket, find_agent]
        writes = [assign_ticket, set_priority, add_note, close_ticket, delete_ticket]
        yield App([*reads, *writes], state=state)
