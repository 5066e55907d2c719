"""What Alembic runs, inside the transaction that `migrate` holds."""

from alembic import context

from tercel.storage._database import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
