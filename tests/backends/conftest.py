from tests.backends.stub import no_server_settings, silent_url, stub

__all__ = ["no_server_settings", "silent_url", "stub"]
