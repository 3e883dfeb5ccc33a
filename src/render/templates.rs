//! The built-in templates and a site's overrides.

use super::markup::{Markup, parse_json_values};
use crate::model::Seconds;
use crate::util::text;
use minijinja::{AutoEscape, Environment, UndefinedBehavior, Value};
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

/// The name and source of each file in `templates/`.
const BUILT_IN: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/templates.rs"));

/// Limits on one rendering of a site's template, far above what the built-in ones need.
const MAX_INSTRUCTIONS: u64 = 1_000_000;
const MAX_OUTPUT_BYTES: usize = 1 << 20;

/// The contents of a site's template directory. A file overrides the built-in template of the same name.
pub struct SiteTemplates {
    pub directory: PathBuf,
    /// By file name.
    pub sources: BTreeMap<String, String>,
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {error}", path.display())]
pub struct TemplateSyntaxError {
    path: PathBuf,
    error: minijinja::Error,
}

#[derive(Debug, thiserror::Error)]
enum RenderError {
    #[error(transparent)]
    Template(#[from] minijinja::Error),
    #[error(transparent)]
    Encoding(#[from] std::string::FromUtf8Error),
    #[error("it writes nothing")]
    EmptyOutput,
    #[error("it does not write JSON")]
    InvalidJson(#[from] serde_json::Error),
}

pub struct Templates {
    built_in: Environment<'static>,
    overrides: Option<Overrides>,
}

struct Overrides {
    directory: PathBuf,
    names: Vec<String>,
    /// Falls back to the built-in templates for names that `directory` lacks.
    environment: Environment<'static>,
}

pub fn list_layouts() -> impl Iterator<Item = &'static str> {
    BUILT_IN.iter().map(|&(name, _)| name).filter(|name| Markup::from_template_name(name) != Markup::Lines)
}

impl Templates {
    pub fn new(site_templates: Option<SiteTemplates>) -> Result<Self, TemplateSyntaxError> {
        Ok(Self { built_in: create_environment(), overrides: site_templates.map(Overrides::new).transpose()? })
    }

    pub fn has_overrides(&self) -> bool {
        self.overrides.is_some()
    }

    /// Uses the built-in template if the site's fails.
    pub fn render_template(&self, name: &str, variables: Value) -> String {
        match self.overrides.as_ref().map(|overrides| overrides.render_template(name, variables.clone())) {
            Some(Ok(text)) => return text,
            Some(Err(error)) => tracing::warn!("{error:#}; using the built-in template instead"),
            None => {}
        }
        self.built_in.get_template(name).and_then(|template| template.render(variables)).unwrap_or_else(|error| {
            tracing::error!("the built-in template {name} failed: {error}");
            format!("jobherald could not render this message: its template {name} failed")
        })
    }

    /// Returns the error, if any, from rendering `variables` with the site's templates.
    pub fn find_render_error(&self, name: &str, variables: Value) -> Option<String> {
        Some(format!("{:#}", self.overrides.as_ref()?.render_template(name, variables).err()?))
    }

    /// Returns a message for each file whose name is within one edit of a built-in template's.
    pub fn find_misspelled_names(&self) -> Vec<String> {
        let Some(overrides) = &self.overrides else { return Vec::new() };
        let get_stem = |name: &str| name.split('.').next().unwrap_or_default().to_lowercase();
        let suggest_name = |name: &String| {
            let (suggestion, _) = BUILT_IN
                .iter()
                .find(|(known, _)| strsim::damerau_levenshtein(&get_stem(known), &get_stem(name)) <= 1)?;
            let path = overrides.directory.join(name);
            Some(format!("{} replaces no template: did you mean {suggestion}?", path.display()))
        };
        overrides.names.iter().filter(|name| get_built_in_source(name).is_none()).filter_map(suggest_name).collect()
    }
}

impl Overrides {
    fn new(SiteTemplates { directory, sources }: SiteTemplates) -> Result<Self, TemplateSyntaxError> {
        let mut environment = create_environment();
        environment.set_fuel(Some(MAX_INSTRUCTIONS));
        let names = sources.keys().cloned().collect();
        for (name, source) in sources {
            let path = directory.join(&name);
            environment.add_template_owned(name, source).map_err(|error| TemplateSyntaxError { path, error })?;
        }
        Ok(Self { directory, names, environment })
    }

    /// The error's chain starts with the template's name and directory.
    fn render_template(&self, name: &str, variables: Value) -> anyhow::Result<String> {
        self.render_and_validate(name, variables).map_err(|error| {
            anyhow::Error::from(error).context(format!("template {name} in {}", self.directory.display()))
        })
    }

    fn render_and_validate(&self, name: &str, variables: Value) -> Result<String, RenderError> {
        let mut output = BoundedBuffer(Vec::new());
        self.environment.get_template(name)?.render_captured_to(variables, &mut output)?;
        let text = String::from_utf8(output.0)?;
        let markup = Markup::from_template_name(name);
        if markup == Markup::Lines && text.trim().is_empty() {
            return Err(RenderError::EmptyOutput);
        }
        if markup.is_json() {
            parse_json_values(&text)?;
        }
        Ok(text)
    }
}

fn get_built_in_source(name: &str) -> Option<&'static str> {
    BUILT_IN.iter().find(|(known, _)| *known == name).map(|&(_, source)| source)
}

/// Built-in templates are compiled on first use.
fn create_environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_debug(false);
    environment.set_loader(|name| Ok(get_built_in_source(name)));
    environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    // With any auto-escape mode, a macro's output is a safe string. The formatter does the escaping.
    environment.set_auto_escape_callback(|_| AutoEscape::Custom("markup".into()));
    environment.set_formatter(|out, state, value| {
        match value.as_str() {
            Some(trusted) if value.is_safe() => out.write_str(trusted)?,
            _ if value.is_none() || value.is_undefined() => {}
            _ if value.is_number() => write!(out, "{value}")?,
            _ => out.write_str(&Markup::from_template_name(state.name()).format_value(value))?,
        }
        Ok(())
    });
    environment.add_filter("duration", |seconds: i64| Value::from_safe_string(text::format_duration(Seconds(seconds))));
    environment.add_filter("size", |bytes: u64| Value::from_safe_string(text::format_size(bytes)));
    environment
        .add_filter("count", |number: usize, noun: &str| Value::from_safe_string(text::format_count(number, noun)));
    environment.add_filter("cut", |value: &str, max: usize| {
        text::truncate_text(&text::sanitize_text(value), max).into_owned()
    });
    environment.add_filter("percent_of", compute_percentage);
    environment
}

/// Never rounds to 0 or 100: those mean that `part` is zero or equals `total`.
fn compute_percentage(part: f64, total: f64) -> u32 {
    match 100.0 * part / total {
        _ if part <= 0.0 || total <= 0.0 => 0,
        percent @ ..100.0 => (percent.round() as u32).clamp(1, 99),
        percent => percent.round() as u32,
    }
}

/// Rejects writes beyond `MAX_OUTPUT_BYTES`.
struct BoundedBuffer(Vec<u8>);

impl io::Write for BoundedBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_OUTPUT_BYTES {
            return Err(io::Error::other("it writes more than 1 MiB"));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
