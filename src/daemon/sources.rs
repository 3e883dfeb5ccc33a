//! The running sources.

use super::WatchOptions;
use crate::config;
use crate::model::Text;
use crate::pipeline::Pipeline;
use crate::source::{Batch, ResumeState, SourceContext, SourceState, build_source};
use crate::store::Store;
use crate::util::time::MINUTE;
use std::collections::{BTreeMap, BTreeSet};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

pub struct Sources {
    pub batches: mpsc::Receiver<Batch>,
    settings: BTreeMap<Text, config::SourceSettings>,
    /// The sources that have not yet been read up to date. `None` once all have.
    lagging_names: Option<BTreeSet<Text>>,
    _aborted_on_drop: JoinSet<()>,
}

impl Sources {
    pub fn start(
        options: &WatchOptions,
        pipeline: &Pipeline,
        store: &Store,
        states: &mut BTreeMap<Text, SourceState>,
    ) -> anyhow::Result<Self> {
        let config = &pipeline.context.config;
        let now = pipeline.context.clock.now();
        let sources = options.sources.clone().unwrap_or_else(|| config.list_effective_sources());
        let settings: BTreeMap<_, _> = sources.into_iter().map(|source| (source.get_name(), source)).collect();
        let (sender, batches) = mpsc::channel(4);
        let mut tasks = JoinSet::new();
        for (name, source) in &settings {
            let cursor = states.get(name).and_then(|state| state.cursor.clone());
            if cursor.is_some() && options.from_start {
                tracing::info!("{name} has been read before, so --from-start changes nothing for it");
            }
            // A new source resumes the files that were followed under another path.
            let file_positions = store.load_file_positions(cursor.is_some().then_some(name));
            let resume = ResumeState {
                states: states.values().collect(),
                tracker: &pipeline.tracker,
                file_positions: file_positions.map_err(|error| store.explain_error(error))?,
                sampled_resources: pipeline.sampled_resources.clone(),
                is_dry_run: options.dry_run,
            };
            let context = SourceContext {
                name: name.clone(),
                cluster: source.get_cluster().cloned(),
                zone: config.zone.clone(),
                clock: pipeline.context.clock.clone(),
                cursor,
                from_start: options.from_start,
                once: options.once,
                batches: sender.clone(),
            };
            build_source(source, config, &pipeline.context.clock, resume)?.spawn_tasks(context, &mut tasks)?;

            let state = states
                .entry(name.clone())
                .or_insert_with(|| SourceState { last_record_at: now, ..SourceState::default() });
            state.is_configured = true;
            state.previous_poll_at = state.polled_at;
            state.polled_at.take_if(|polled_at| now - *polled_at >= MINUTE);
            state.scope = source.get_scope().map(|scope| (scope, source.get_cluster().cloned()));
        }
        let lagging_names = Some(settings.keys().cloned().collect());
        Ok(Self { batches, settings, lagging_names, _aborted_on_drop: tasks })
    }

    pub fn get_settings(&self, name: &str) -> Option<&config::SourceSettings> {
        self.settings.get(name)
    }

    pub fn list_names(&self) -> impl Iterator<Item = &Text> {
        self.settings.keys()
    }

    /// An unreadable capture file does not keep the watcher from being up to date; a controller that is down does.
    pub fn record_poll(&mut self, name: &Text, has_responded: bool) {
        let is_capture = matches!(self.settings.get(name), Some(config::SourceSettings::Capture(_)));
        if let Some(names) = &mut self.lagging_names
            && (has_responded || is_capture)
        {
            names.remove(name);
        }
    }

    /// True once, when every source has been read up to date.
    pub fn take_caught_up(&mut self) -> bool {
        self.lagging_names.take_if(|names| names.is_empty()).is_some()
    }

    /// Standard input cannot be read again.
    pub fn can_restart(&self) -> bool {
        !self
            .settings
            .values()
            .any(|source| matches!(source, config::SourceSettings::Capture(capture) if capture.path == *"-"))
    }
}
