//! The hosts that users' notifiers may post to.

use url::Url;

/// A leading dot matches every subdomain.
const PUBLIC_SERVICES: &[&str] = &[
    "hooks.slack.com",
    "slack.com",
    ".cloud.mattermost.com",
    ".api.powerplatform.com",
    ".logic.azure.com",
    "discord.com",
    "discordapp.com",
    "api.telegram.org",
    "matrix.org",
    "matrix-client.matrix.org",
    "ntfy.sh",
];

/// Whether a user's notifier may post to `url`: a public chat service over HTTPS, or a host in `allow_hosts`.
pub fn is_url_allowed(url: &Url, allow_hosts: &[String]) -> bool {
    let Some(host) = url.host_str() else { return false };
    let host_and_port = format!("{host}:{}", url.port_or_known_default().unwrap_or(0));
    let matches_pattern = |pattern: &str| {
        let pattern = pattern.trim().trim_start_matches('*').to_lowercase();
        [host, &host_and_port]
            .iter()
            .any(|host| if pattern.starts_with('.') { host.ends_with(&pattern) } else { **host == pattern })
    };
    let is_public = url.scheme() == "https"
        && url.port().is_none()
        && PUBLIC_SERVICES.iter().any(|pattern| matches_pattern(pattern));
    let is_listed =
        matches!(url.scheme(), "http" | "https") && allow_hosts.iter().any(|pattern| matches_pattern(pattern));
    url.username().is_empty() && url.password().is_none() && (is_public || is_listed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_public_services_and_allow_listed_hosts_are_allowed() {
        let allow_hosts = ["Chat.example.org", "*.lab.example.org", "127.0.0.1:8065"].map(String::from);
        let check_url = |url: &str| is_url_allowed(&url.parse().unwrap(), &allow_hosts);
        for url in [
            "https://hooks.slack.com/services/T/B/x",
            "https://a.b.api.powerplatform.com:443/x?sig=1",
            "http://chat.example.org:8065/hooks/x",
            "https://mm.lab.example.org/",
            "http://127.0.0.1:8065/",
        ] {
            assert!(check_url(url), "{url}");
        }
        for url in [
            "http://hooks.slack.com/x",
            "https://hooks.slack.com:8443/x",
            "https://hooks.slack.com.example.net/x",
            "https://hooks.slack.com@example.net/x",
            "https://user:pass@chat.example.org/x",
            "https://notdiscord.com/x",
            "https://x.chat.example.org/",
            "https://otherlab.example.org/",
            "ftp://chat.example.org/",
            "http://127.0.0.1:9/",
        ] {
            assert!(!check_url(url), "{url}");
        }
    }
}
