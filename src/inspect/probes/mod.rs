//! Read-only queries of the file system, which run in a child process with the rights of the job's owner.

mod access;
mod directories;
mod environments;
pub mod files;
mod inputs;
mod modules;
mod path;
mod pattern;
mod prober;
mod script_file;
mod shadowing;
mod space;
mod viewpoint;

pub use access::AccessProbe;
pub use directories::{DirectoryProbe, InterpreterLibraryProbe, UserLibraryProbe};
pub use environments::EnvironmentProbe;
pub use inputs::InputProbe;
pub use modules::{ModuleContentProbe, ModuleNameProbe, ModuleSources, parse_modulefile, parse_spider_cache};
pub use path::PathProbe;
pub use pattern::PatternProbe;
pub use prober::{ProbeCache, Prober};
pub use script_file::{ScriptFile, ScriptFileProbe};
pub use shadowing::ShadowProbe;
pub use space::SpaceProbe;
pub use viewpoint::Viewpoint;

use crate::user_process::ProbeQuery;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

/// A query. It only reads, and bounds the entries and bytes that it reads.
pub trait Probe: Serialize + DeserializeOwned {
    type Facts: Serialize + DeserializeOwned;

    /// Runs in the child process.
    fn gather_facts(&self) -> Self::Facts;
}

type Handler = fn(&ProbeQuery) -> Option<Value>;

/// One line for each probe.
const HANDLERS: &[Handler] = &[
    handle_query::<AccessProbe>,
    handle_query::<DirectoryProbe>,
    handle_query::<EnvironmentProbe>,
    handle_query::<InputProbe>,
    handle_query::<InterpreterLibraryProbe>,
    handle_query::<ModuleContentProbe>,
    handle_query::<ModuleNameProbe>,
    handle_query::<PathProbe>,
    handle_query::<PatternProbe>,
    handle_query::<UserLibraryProbe>,
    handle_query::<ScriptFileProbe>,
    handle_query::<ShadowProbe>,
    handle_query::<SpaceProbe>,
];

/// The child's side of [`Prober::run_probe`].
pub fn serve_probe(query: &ProbeQuery) -> Option<Value> {
    HANDLERS.iter().find_map(|handler| handler(query))
}

fn handle_query<P: Probe>(query: &ProbeQuery) -> Option<Value> {
    if query.name != std::any::type_name::<P>() {
        return None;
    }
    serde_json::to_value(serde_json::from_str::<P>(&query.arguments).ok()?.gather_facts()).ok()
}
