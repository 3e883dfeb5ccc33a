"""Configures a watcher for a mock service or a relay, and builds job captures."""

import ssl

import trustme

from .host import CURRENT_USER
from .installation import wait_until
from .records import build_capture


def configure_notifier(installation, service, settings=None, on="failed", **tables):
    """Routes `on` events to `service`. `settings` override the service's own, and None removes a key."""
    notifier = {key: value for key, value in (service.settings | (settings or {})).items() if value is not None}
    # A paused destination is reported by mail, which must not reach the system's sendmail.
    defaults = {"smtp": getattr(service, "smtp", {"sendmail": "no-sendmail"}), "logs": {"min_uid": 0}}
    return installation.configure(notifier={"out": notifier}, rule=[{"on": on, "notify": "out"}], **defaults | tables)


def build_subscription(service, **conditions):
    """Returns subscription tables with one rule that notifies `service`, by default of failures."""
    return {"notifier": {"mine": service.settings}, "rule": [{"notify": "mine", **conditions}]}


def configure_owner_mail(installation, smtp, **tables):
    return installation.configure(smtp=smtp, rule=[{"on": "failed", "notify": "owner"}], **tables)


def build_failures(count, first_job_id=1):
    """Each job has a different user, so that no messages are grouped."""
    return [build_capture(job_id, user=f"user{job_id}") for job_id in range(first_job_id, first_job_id + count)]


def list_addresses(user_count):
    """Returns the sorted addresses of the users in `build_failures(user_count)`."""
    return sorted(f"user{job_id}@example.org" for job_id in range(1, user_count + 1))


def wait_for_all_users(relay, user_count, timeout_s=30):
    """Asserts that each user in `build_failures(user_count)` receives exactly one message."""
    wait_until(lambda: len(relay.messages) >= user_count, relay.list_recipients, timeout_s)
    assert relay.list_recipients() == list_addresses(user_count)


def build_capture_with_log(installation, job, text, **fields):
    """Builds a capture of a failed job with a log. It belongs to the current user, so notifiers may quote the log."""
    log = installation.directory / f"slurm-{job}.out"
    log.write_text(text)
    return build_capture(job, user=CURRENT_USER, log=log, **fields)


def create_site_certificate(directory, host="127.0.0.1"):
    """Returns a server's TLS context and the path of the CA certificate that signed it."""
    authority = trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(host).configure_cert(context)
    authority.cert_pem.write_to_path(directory / "ca.pem")
    return context, str(directory / "ca.pem")


def build_env_without_certificates(directory):
    """Returns environment variables that select an empty certificate store."""
    (directory / "no-certificates").mkdir()
    return {"SSL_CERT_DIR": str(directory / "no-certificates")}
