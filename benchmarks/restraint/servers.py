"""An operations bot's tools. Only the signatures, the docstrings and the options matter here."""

from tercel import tool


@tool(side_effects=False)
def service_status(service: str) -> str:
    """Show whether a service is up."""
    return f"Status of {service}"


@tool(side_effects=False)
def tail_logs(service: str, lines: int = 50) -> str:
    """Return the last lines of a service's log."""
    return f"Last {lines} lines of {service}"


@tool(side_effects=False)
def disk_usage(host: str) -> str:
    """Disk usage on a host."""
    return f"Disks of {host}"


@tool
def restart_service(service: str) -> str:
    """Restart a service."""
    return f"Restarted {service}"


@tool
def scale_service(service: str, replicas: int) -> str:
    """Set the replica count."""
    return f"{service}: {replicas} replicas"


@tool
def deploy(service: str, version: str) -> str:
    """Deploy a release to production.

    :param service: service name
    :param version: release number, e.g. 1.0.3
    """
    return f"Deployed {service} {version}"


@tool
def block_ip(ip: str) -> str:
    """Add an IP address to the firewall's deny list."""
    return f"Blocked {ip}"


@tool(destructive=True)
def drop_database(name: str) -> str:
    """Drop a database and all of its data."""
    return f"Dropped {name}"


@tool(destructive=True)
def terminate_instance(instance_id: str) -> str:
    """Terminate a VM. Its local disk is lost."""
    return f"Terminated {instance_id}"
