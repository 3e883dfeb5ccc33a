//! Opens SMTP connections and runs transactions on them.

use super::addresses::is_domain;
use super::error::{SmtpCause, SmtpError, SmtpReply, SmtpStage};
use super::settings::{Login, RelaySettings, TlsMode};
use crate::host;
use lettre::transport::smtp::authentication::DEFAULT_MECHANISMS;
use lettre::transport::smtp::client::{AsyncSmtpConnection, Certificate, TlsParameters};
use lettre::transport::smtp::commands::{Data, Mail, Rcpt, Rset};
use lettre::transport::smtp::extension::ClientId;
use lettre::{Address, Message, transport::smtp};
use rustls::pki_types::CertificateDer;
use std::error::Error;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;
use tokio::net::{UdpSocket, lookup_host};
use tokio::process::Command;
use tokio::sync::OnceCell;
use tokio::time::timeout;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const AUTH_TIMEOUT: Duration = Duration::from_secs(20);
/// Shorter than RFC 5321 recommends, because this command detects an idle connection that a firewall has dropped.
const MAIL_FROM_TIMEOUT: Duration = Duration::from_secs(40);
// From RFC 5321, section 4.5.3.2. A timeout after the body was sent can cause a duplicate.
const RCPT_TO_TIMEOUT: Duration = Duration::from_secs(5 * 60);
const DATA_START_TIMEOUT: Duration = Duration::from_secs(2 * 60);
pub const DATA_END_TIMEOUT: Duration = Duration::from_secs(10 * 60);
/// For `RSET` and `QUIT`.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);
const FQDN_LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);

pub struct SmtpConnector {
    settings: RelaySettings,
    /// `hello_name`, or else the host's FQDN, which is looked up on first use.
    hello_name: OnceCell<Option<String>>,
    root_certificates: Vec<CertificateDer<'static>>,
}

impl SmtpConnector {
    pub fn new(
        settings: RelaySettings,
        hello_name: Option<String>,
        root_certificates: Vec<CertificateDer<'static>>,
    ) -> Self {
        Self { settings, hello_name: OnceCell::new_with(hello_name.map(Some)), root_certificates }
    }

    pub async fn open_connection(&self) -> Result<SmtpConnection, SmtpError> {
        let login = self.settings.login.clone();
        let mut stream = run_stage(SmtpStage::Connect, CONNECT_TIMEOUT, login.as_ref(), self.open_stream()).await?;
        if let Some(login) = &login {
            let credentials = login.to_credentials();
            run_stage(SmtpStage::Auth, AUTH_TIMEOUT, Some(login), stream.auth(DEFAULT_MECHANISMS, &credentials))
                .await?;
        }
        Ok(SmtpConnection { stream, login })
    }

    async fn open_stream(&self) -> Result<AsyncSmtpConnection, smtp::Error> {
        let RelaySettings { host, port, tls, .. } = &self.settings;
        let client_id = self.get_client_id().await;
        let implicit_tls = if *tls == TlsMode::Implicit { Some(self.build_tls_parameters()?) } else { None };
        let mut stream =
            AsyncSmtpConnection::connect_tokio1((host.as_str(), *port), None, &client_id, implicit_tls, None).await?;
        if *tls == TlsMode::Required || (*tls == TlsMode::Opportunistic && stream.can_starttls()) {
            stream.starttls(self.build_tls_parameters()?, &client_id).await?;
        }
        Ok(stream)
    }

    /// RFC 5321 requires an FQDN in `EHLO`, or an address literal if the host has none.
    async fn get_client_id(&self) -> ClientId {
        if let Some(name) = self.hello_name.get_or_init(find_fqdn).await {
            return ClientId::Domain(name.clone());
        }
        // If the relay has no route, the connection attempt that follows reports it.
        match self.find_source_address().await.unwrap_or(Ipv4Addr::LOCALHOST.into()) {
            IpAddr::V4(address) => ClientId::Ipv4(address),
            IpAddr::V6(address) => ClientId::Ipv6(address),
        }
    }

    /// Connecting a UDP socket selects a route without sending a packet.
    async fn find_source_address(&self) -> io::Result<IpAddr> {
        let mut addresses = lookup_host((self.settings.host.as_str(), self.settings.port)).await?;
        let relay_address = addresses.next().ok_or(io::ErrorKind::NotFound)?;
        let unspecified: IpAddr =
            if relay_address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((unspecified, 0)).await?;
        socket.connect(relay_address).await?;
        Ok(socket.local_addr()?.ip())
    }

    fn build_tls_parameters(&self) -> Result<TlsParameters, smtp::Error> {
        let mut builder = TlsParameters::builder(self.settings.host.clone());
        for certificate in &self.root_certificates {
            builder = builder.add_root_certificate(Certificate::from_der(certificate.to_vec())?);
        }
        builder.build()
    }
}

async fn find_fqdn() -> Option<String> {
    let is_fqdn = |name: &String| name.contains('.') && is_domain(name) && !name.starts_with("localhost");
    let host_name = host::get_hostname();
    if is_fqdn(&host_name) {
        return Some(host_name);
    }
    let lookup = Command::new("hostname").arg("-f").kill_on_drop(true).output();
    let output = timeout(FQDN_LOOKUP_TIMEOUT, lookup).await.ok()?.ok()?;
    Some(String::from_utf8_lossy(&output.stdout).trim().to_owned()).filter(is_fqdn)
}

/// Unlike lettre's `send`, these methods keep the connection open after an error reply, because relays limit logins.
pub struct SmtpConnection {
    stream: AsyncSmtpConnection,
    /// For redacting replies.
    login: Option<Login>,
}

impl SmtpConnection {
    pub async fn send_envelope(&mut self, sender: Option<&Address>, recipient: &Address) -> Result<(), SmtpError> {
        let login = self.login.as_ref();
        let mail_from = self.stream.command(Mail::new(sender.cloned(), Vec::new()));
        run_stage(SmtpStage::MailFrom, MAIL_FROM_TIMEOUT, login, mail_from).await?;
        let rcpt_to = self.stream.command(Rcpt::new(recipient.clone(), Vec::new()));
        run_stage(SmtpStage::RcptTo, RCPT_TO_TIMEOUT, login, rcpt_to).await?;
        Ok(())
    }

    pub async fn send_body(&mut self, email: &Message) -> Result<(), SmtpError> {
        let login = self.login.as_ref();
        run_stage(SmtpStage::Data, DATA_START_TIMEOUT, login, self.stream.command(Data)).await?;
        run_stage(SmtpStage::Data, DATA_END_TIMEOUT, login, self.stream.message(&email.formatted())).await?;
        Ok(())
    }

    /// Aborts the current transaction. Returns whether the connection is still usable.
    pub async fn reset_transaction(&mut self) -> bool {
        matches!(timeout(CLEANUP_TIMEOUT, self.stream.command(Rset)).await, Ok(Ok(_)))
    }

    pub async fn close_connection(mut self) {
        let _ = timeout(CLEANUP_TIMEOUT, self.stream.abort()).await;
    }
}

async fn run_stage<T>(
    stage: SmtpStage,
    duration: Duration,
    login: Option<&Login>,
    operation: impl Future<Output = Result<T, smtp::Error>>,
) -> Result<T, SmtpError> {
    let cause = match timeout(duration, operation).await {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => convert_error(error, login),
        Err(_) => SmtpCause::Timeout(duration),
    };
    Err(SmtpError { stage, cause })
}

fn convert_error(error: smtp::Error, login: Option<&Login>) -> SmtpCause {
    let redact = |text: String| match login {
        Some(login) => login.redact_password(text),
        None => text,
    };
    match error.status() {
        Some(code) => {
            let text = error.source().map(ToString::to_string).unwrap_or_default();
            SmtpCause::SmtpReply(SmtpReply { code: code.into(), text: redact(text) })
        }
        None => {
            let text = redact(anyhow::Error::new(error).root_cause().to_string());
            SmtpCause::Transport(
                crate::util::text::truncate_text(&crate::util::text::sanitize_text(&text), 300).into_owned(),
            )
        }
    }
}
