//! Extracts the search paths from the text of a Lua or Tcl modulefile. Nothing is executed: a value that needs more than
//! literals and variables is skipped.

use foldhash::HashMap;
use std::path::{Path, PathBuf};

const MAX_VALUE_LENGTH: usize = 4096;
const MAX_NESTING_DEPTH: usize = 8;

/// Each variable that a module extends, with one directory that it adds.
pub type SearchPaths = Vec<(String, PathBuf)>;
type Variables<'a> = HashMap<&'a str, String>;

/// `None` if `text` is not a modulefile.
pub fn parse_modulefile(name: &str, file: &Path, text: &str) -> Option<SearchPaths> {
    let (short_name, version) = name.rsplit_once('/').unwrap_or((name, ""));
    let is_lua = file.extension().is_some_and(|extension| extension == "lua");
    if !is_lua && !text.starts_with("#%Module") {
        return None;
    }
    let functions = [("myModuleName()", short_name), ("myModuleVersion()", version), ("myModuleFullName()", name)];
    let mut variables: Variables = functions.into_iter().map(|(function, value)| (function, value.into())).collect();
    let mut paths = SearchPaths::new();
    for line in text.lines().map(str::trim) {
        let addition =
            if is_lua { parse_lua_line(line, &mut variables) } else { parse_tcl_line(line, name, &mut variables) };
        if let Some((variable, value)) = addition {
            paths.extend(
                value.split(':').filter(|entry| entry.starts_with('/')).map(|entry| (variable.clone(), entry.into())),
            );
        }
    }
    Some(paths)
}

fn set_variable<'a>(variables: &mut Variables<'a>, name: &'a str, value: Option<String>) {
    match value.filter(|value| value.len() <= MAX_VALUE_LENGTH) {
        Some(value) => variables.insert(name, value),
        None => variables.remove(name),
    };
}

/// Returns the variable and the value that `line` adds to it.
fn parse_lua_line<'a>(line: &'a str, variables: &mut Variables<'a>) -> Option<(String, String)> {
    if let Some(call) = ["prepend_path", "append_path"].iter().find_map(|function| line.strip_prefix(function)) {
        let mut rest = call.trim_start().strip_prefix(['(', '{'])?;
        let variable = evaluate_lua(&mut rest, variables, 0)?;
        rest = rest.strip_prefix(',')?;
        return Some((variable, evaluate_lua(&mut rest, variables, 0)?));
    }
    let (name, mut rest) = line.trim_start_matches("local ").split_once('=')?;
    let value = evaluate_lua(&mut rest, variables, 0);
    set_variable(variables, name.trim(), value);
    None
}

/// Consumes one expression of strings, variables, `..` and `pathJoin` from `rest`.
fn evaluate_lua(rest: &mut &str, variables: &Variables, depth: usize) -> Option<String> {
    let mut value = String::new();
    while depth < MAX_NESTING_DEPTH && value.len() <= MAX_VALUE_LENGTH {
        *rest = rest.trim_start();
        if let Some(quote) = rest.chars().next().filter(|c| matches!(c, '"' | '\'')) {
            let (literal, after) = rest[1..].split_once(quote)?;
            value += literal;
            *rest = after;
        } else if let Some(arguments) = rest.strip_prefix("pathJoin(") {
            *rest = arguments;
            value += &evaluate_lua(rest, variables, depth + 1)?;
            while let Some(arguments) = rest.strip_prefix(',')
                && value.len() <= MAX_VALUE_LENGTH
            {
                *rest = arguments;
                value.extend(["/", &evaluate_lua(rest, variables, depth + 1)?]);
            }
            *rest = rest.strip_prefix(')')?;
        } else {
            let length = count_name_bytes(rest);
            let (name, after) = rest.split_at(if rest[length..].starts_with("()") { length + 2 } else { length });
            value += variables.get(name)?;
            *rest = after;
        }
        *rest = rest.trim_start();
        match rest.strip_prefix("..") {
            Some(after) => *rest = after,
            None => return Some(value),
        }
    }
    None
}

fn parse_tcl_line<'a>(line: &'a str, module_name: &str, variables: &mut Variables<'a>) -> Option<(String, String)> {
    let (command, rest) = line.split_once(char::is_whitespace)?;
    let (name, word) = rest.trim_start().split_once(char::is_whitespace)?;
    let variable = match (command, name) {
        ("set" | "setenv", _) => {
            let value = evaluate_tcl(word, module_name, variables);
            set_variable(variables, name, value);
            return None;
        }
        ("prepend-path" | "append-path", _) => name,
        ("module", "use") => "MODULEPATH",
        _ => return None,
    };
    Some((variable.into(), evaluate_tcl(word, module_name, variables)?))
}

fn evaluate_tcl(word: &str, module_name: &str, variables: &Variables) -> Option<String> {
    let word = word.trim().trim_end_matches(';').replace("[module-info name]", module_name).replace("$::env(", "$env(");
    let word = word.strip_prefix('{').and_then(|word| word.strip_suffix('}')).unwrap_or(&word).trim_matches('"');
    let mut parts = word.split('$');
    let mut value = parts.next()?.to_owned();
    for part in parts {
        let (name, literal) = match (part.strip_prefix('{'), part.strip_prefix("env(")) {
            (Some(rest), _) => rest.split_once('}')?,
            (_, Some(rest)) => rest.split_once(')')?,
            _ => part.split_at(count_name_bytes(part)),
        };
        value.extend([variables.get(name)?, literal]);
        if value.len() > MAX_VALUE_LENGTH {
            return None;
        }
    }
    (!value.contains('[')).then_some(value)
}

fn count_name_bytes(text: &str) -> usize {
    text.bytes().take_while(|&byte| byte.is_ascii_alphanumeric() || byte == b'_').count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_paths(file: &str, text: &str) -> Option<Vec<String>> {
        let paths = parse_modulefile("a/1.0", file.as_ref(), text)?;
        Some(paths.iter().map(|(variable, path)| format!("{variable}={}", path.display())).collect())
    }

    #[test]
    fn lua_variables_and_joins_are_resolved() {
        let text = r#"local root = pathJoin("/sw", myModuleName(), myModuleVersion())
            prepend_path("PATH", pathJoin(root, "bin"))
            append_path{'PYTHONPATH', root .. "/lib", priority=1}
            -- prepend_path("PATH", "/comment")
            prepend_path("PATH", pathJoin(os.getenv("X"), "bin"))"#;
        assert_eq!(list_paths("1.0.lua", text).unwrap(), ["PATH=/sw/a/1.0/bin", "PYTHONPATH=/sw/a/1.0/lib"]);
    }

    #[test]
    fn tcl_variables_are_resolved() {
        let text = "#%Module\nset root /sw/[module-info name]\nsetenv A ${root}/x\nprepend-path\tPATH  \"$env(A)/bin\"\n\
            module use $root/modules\nprepend-path PATH $unknown/bin\nprepend-path PATH /[exec id]";
        assert_eq!(list_paths("1.0", text).unwrap(), ["PATH=/sw/a/1.0/x/bin", "MODULEPATH=/sw/a/1.0/modules"]);
        assert_eq!(list_paths("README", "prepend-path PATH /a"), None);
    }
}
