"""A webhook receiver without validation, and accessors for tests of message content."""

import re

from .services_http import AcceptedMessage, HttpService, Response


class Sink(HttpService):
    """Does not verify signatures or timestamps, so it works with an offset `Clock`."""

    permanent_error = Response(410)

    @property
    def settings(self):
        return {"type": "webhook", "url": f"{self.url}/{self.secret}"}

    def handle_request(self, request):
        body = request.json
        self.messages.append(AcceptedMessage(request.body.decode(), "", body, body["id"]))
        return Response(204)

    @property
    def events(self):
        return [event for message in list(self.messages) for event in message.raw["events"]]

    @property
    def jobs(self):
        return sorted(int(event["job"]["id"]) for event in self.events if event["job"])

    @property
    def incidents(self):
        return [event["diagnosis"]["summary"] for event in self.events if event["event"] == "incident"]

    def get_event(self, job):
        (event,) = [event for event in self.events if event["job"] and event["job"]["id"] == str(job)]
        return event


def list_event_kinds(sink):
    return [event["event"] for event in sink.events]


def list_titles(service):
    return [message.text.splitlines()[0] for message in list(service.messages)]


def list_failure_counts(service):
    """Returns the number of failed jobs in each message's title."""
    counts = [re.search(r"(\d+) failed|(\d+) jobs [^:]*failed|Job .* failed", title) for title in list_titles(service)]
    return [int(count[1] or count[2] or 1) if count else 0 for count in counts]


def list_mail_to(relay, user):
    return [mail for mail in list(relay.messages) if mail.channel in (user, f"{user}@example.org")]
