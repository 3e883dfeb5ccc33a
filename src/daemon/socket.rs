//! Serves queries over HTTP on a Unix socket, since users cannot read a site's store. The peer's uid authenticates them.

use crate::context::AppContext;
use crate::host::{self, Account};
use crate::service::{self, Principal, RoleResolver, ServiceRequest};
use crate::store::{ReadClass, SharedStore};
use crate::util::text::to_safe_json;
use axum::body::Bytes;
use axum::extract::connect_info::Connected;
use axum::extract::{ConnectInfo, DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::serve::{IncomingStream, Listener};
use foldhash::HashMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::sync::{Arc, Weak};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Mutex, watch};

const MAX_REQUEST_BYTES: usize = 4096;
/// Keeps one user from exhausting the watcher's file descriptors.
const MAX_CONNECTIONS_PER_USER: usize = 128;

/// Handle to the socket's task, which keeps running if the handle is dropped.
pub struct SocketServer(watch::Sender<Arc<AppContext>>);

impl SocketServer {
    pub fn set_context(&self, context: Arc<AppContext>) {
        self.0.send_replace(context);
    }
}

pub fn serve_queries(context: &Arc<AppContext>, store: SharedStore) -> SocketServer {
    let (sender, receiver) = watch::channel(context.clone());
    let config = &context.config;
    if config.serves_socket() {
        let path = config.get_socket_path();
        match bind_socket(&path) {
            Ok(socket) => {
                let router = axum::Router::new()
                    .route(service::REQUEST_PATH, axum::routing::post(handle_query))
                    .layer(DefaultBodyLimit::max(MAX_REQUEST_BYTES))
                    .with_state(SocketState { context: receiver, store, roles: Arc::default() });
                let listener = PeerListener { socket, query_locks: HashMap::default() };
                tokio::spawn(
                    axum::serve(listener, router.into_make_service_with_connect_info::<PeerConnection>()).into_future(),
                );
            }
            Err(error) => tracing::warn!("cannot serve users' queries at {}: {error}", path.display()),
        }
    }
    SocketServer(sender)
}

fn bind_socket(path: &Path) -> io::Result<UnixListener> {
    if let Some(directory) = path.parent().filter(|directory| !directory.exists()) {
        fs::create_dir_all(directory)?;
        fs::set_permissions(directory, Permissions::from_mode(0o755))?;
    }
    // A watcher that was killed leaves its socket file.
    if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
        && std::os::unix::net::UnixStream::connect(path).is_err()
    {
        fs::remove_file(path)?;
    }
    let socket = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(socket)
}

#[derive(Clone, Debug)]
struct Peer {
    uid: u32,
    /// Serializes one user's queries, so that they occupy one read connection. Each open connection holds a reference.
    query_lock: Arc<Mutex<()>>,
}

struct PeerListener {
    socket: UnixListener,
    query_locks: HashMap<u32, Weak<Mutex<()>>>,
}

impl Listener for PeerListener {
    type Io = UnixStream;
    type Addr = Peer;

    async fn accept(&mut self) -> (UnixStream, Peer) {
        loop {
            let (stream, _) = Listener::accept(&mut self.socket).await;
            let Ok(uid) = stream.peer_cred().map(|credentials| credentials.uid()) else { continue };
            self.query_locks.retain(|_, lock| lock.strong_count() > 0);
            let query_lock = self.query_locks.get(&uid).and_then(Weak::upgrade).unwrap_or_default();
            if Arc::strong_count(&query_lock) <= MAX_CONNECTIONS_PER_USER {
                self.query_locks.insert(uid, Arc::downgrade(&query_lock));
                return (stream, Peer { uid, query_lock });
            }
        }
    }

    fn local_addr(&self) -> io::Result<Peer> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

/// The connection's service owns the only long-lived copy of a `Peer`; requests share it.
#[derive(Clone)]
struct PeerConnection(Arc<Peer>);

impl Connected<IncomingStream<'_, PeerListener>> for PeerConnection {
    fn connect_info(stream: IncomingStream<'_, PeerListener>) -> Self {
        Self(Arc::new(stream.remote_addr().clone()))
    }
}

#[derive(Clone)]
struct SocketState {
    context: watch::Receiver<Arc<AppContext>>,
    store: SharedStore,
    roles: Arc<RoleResolver>,
}

async fn handle_query(
    State(SocketState { context, store, roles }): State<SocketState>,
    ConnectInfo(PeerConnection(peer)): ConnectInfo<PeerConnection>,
    body: Bytes,
) -> Result<String, (StatusCode, String)> {
    let query: ServiceRequest = serde_json::from_slice(&body).map_err(|error| {
        (
            StatusCode::BAD_REQUEST,
            format!("cannot parse the request: {error}; the client and watcher versions may differ"),
        )
    })?;
    // The query holds the lock until it ends, even if its client disconnects.
    let lock = peer.query_lock.clone().lock_owned().await;
    let context = context.borrow().clone();
    let principal = identify_principal(peer.uid, &query, &roles, &context)
        .await
        .ok_or_else(|| (StatusCode::FORBIDDEN, format!("uid {} has no account on the watcher's host", peer.uid)))?;
    if let Principal::Privileged(name, roles) = &principal
        && !matches!(query, ServiceRequest::Roles)
    {
        let role = if roles.helpdesk.is_some() { "help desk member" } else { "coordinator" };
        tracing::info!("query by {role} {name}: {}", to_safe_json(&query).unwrap_or_default());
    }
    let response = if query.is_update() {
        store.run_exclusive(move |store| query.execute_request(store, &context, &principal)).await
    } else {
        let execute = move |store: &mut _| {
            let _lock = lock;
            Ok(query.execute_request(store, &context, &principal))
        };
        store.read(ReadClass::Query, execute).await.unwrap_or_else(|error| Err(error.into()))
    };
    response.map_err(|error| (StatusCode::UNPROCESSABLE_ENTITY, format!("{error:#}")))
}

async fn identify_principal(
    uid: u32,
    query: &ServiceRequest,
    roles: &RoleResolver,
    context: &AppContext,
) -> Option<Principal> {
    if uid == 0 || uid == host::get_uid() {
        return Some(Principal::Operator);
    }
    let account = tokio::task::spawn_blocking(move || Account::lookup_uid(uid)).await.ok()??;
    if query.is_job_query() {
        Some(roles.resolve_principal(account, &context.config).await)
    } else {
        Some(Principal::User(account.name))
    }
}
