//! `status`, `history`, `digest` and `retry`: queries on the caller's own store, or else to the site's watcher.

use crate::context::AppContext;
use crate::service::{Principal, ServiceRequest, Status, format_status};
use crate::store::{Lease, Store};
use crate::util::text::format_count;
use anyhow::bail;
use std::io::Write;

pub async fn run_query(query: ServiceRequest, context: AppContext) -> anyhow::Result<()> {
    let config = &context.config;
    let mut out = anstream::stdout();
    // With an explicit `state_dir`, query the site's watcher only if that directory is unreadable.
    let is_unreadable =
        std::fs::read_dir(&config.state_dir).is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied);
    let query_site =
        || (config.settings.state_dir.is_none() || is_unreadable).then(|| query.send_to_socket(config)).flatten();
    let open_store = if query.is_update() { Store::open_for_update } else { Store::open };
    let mut store = match open_store(&config.state_dir) {
        Ok(Some(store)) => store,
        missing => {
            let response = match (query_site(), missing, &query) {
                (Some(response), ..) => response?,
                (None, Err(error), _) => return Err(error),
                (None, _, ServiceRequest::Status { json }) => format_status(&Status::default(), *json, &context),
                (None, _, ServiceRequest::History { .. }) => bail!(
                    "no watcher has run with the state in {}, and no site's watcher responds at {}",
                    config.state_dir.display(),
                    config.get_socket_path().display()
                ),
                (None, ..) => format!(
                    "No watcher has run with the state in {}, so there is nothing.\n",
                    config.state_dir.display()
                ),
            };
            return Ok(out.write_all(response.as_bytes())?);
        }
    };
    // A user with a watcher of their own may be served by the site's too. Root's own is the one at the socket.
    let own_response = query.execute_request(&mut store, &context, &Principal::Operator);
    let site_response =
        (own_response.is_err() || !config.serves_socket()).then(query_site).flatten().and_then(Result::ok);
    let response = match (own_response, site_response) {
        (Ok(own_response), Some(site_response)) if matches!(query, ServiceRequest::Status { json: true }) => {
            own_response + &site_response
        }
        (Ok(own_response), Some(site_response)) => {
            format!("From your own watcher:\n\n{own_response}\nFrom the site's watcher:\n\n{site_response}")
        }
        (own_response, site_response) => site_response.map_or(own_response, Ok)?,
    };
    out.write_all(response.as_bytes())?;
    drop(store);
    if query.is_update() {
        match Lease::acquire(&config.state_dir)? {
            Err(holder) => writeln!(out, "The watcher on {} will send them.", holder.host)?,
            Ok(lease) => match crate::daemon::deliver_now(context, lease).await? {
                0 => {}
                undelivered_count => bail!(
                    "{} could not be delivered; `jobherald status` shows the errors",
                    format_count(undelivered_count, "message")
                ),
            },
        }
    }
    Ok(())
}
