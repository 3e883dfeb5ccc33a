//! The options of `sbatch`, on its command line or in a directive.

use crate::util::text::get_file_name;

/// The short options that take a value.
const SHORT_OPTIONS: &str = "A=account a=array B=extra-node-info b=begin C=constraint c=cpus-per-task D=chdir \
    d=dependency e=error F=nodefile G=gpus i=input J=job-name L=licenses M=clusters m=distribution N=nodes n=ntasks \
    o=output p=partition q=qos S=core-spec t=time w=nodelist x=exclude";
/// The long options whose value, if any, cannot be a separate word.
const FLAGS: &str = "contiguous exclusive get-user-env hold ignore-pbs nice no-kill no-requeue oom-kill-step overcommit \
    oversubscribe parsable propagate quiet reboot requeue spread-job stepmgr test-only use-min-nodes verbose wait";

#[derive(Clone, Debug, PartialEq)]
pub struct SbatchOption {
    /// The long name without dashes. A short flag keeps its letter.
    pub name: String,
    pub value: Option<String>,
}

impl std::fmt::Display for SbatchOption {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{}{}", if self.name.len() == 1 { "-" } else { "--" }, self.name)?;
        self.value.as_ref().map_or(Ok(()), |value| write!(out, "={value}"))
    }
}

/// Accounting's `SubmitLine`. It has lost its quoting, so a value with a space is read as several words.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SubmitLine {
    /// Those before the script or `--wrap`.
    pub options: Vec<SbatchOption>,
    /// The first word that is not an option.
    pub script: Option<String>,
    pub arguments: Vec<String>,
    /// Everything after `--wrap`, which may include further options.
    pub wrap: Option<String>,
}

impl SubmitLine {
    /// `None` if the program is not `sbatch`.
    pub fn parse(line: &str) -> Option<Self> {
        let words: Vec<_> = line.split_whitespace().collect();
        let (program, words) = words.split_first()?;
        if get_file_name(program) != "sbatch" {
            return None;
        }
        let (mut options, rest) = parse_options(words);
        let mut rest = rest.iter().map(ToString::to_string);
        if let Some(wrap) = options.pop_if(|option| option.name == "wrap") {
            let wrap = wrap.value.into_iter().chain(rest).collect::<Vec<_>>().join(" ");
            return Some(Self { options, wrap: Some(wrap), ..Self::default() });
        }
        Some(Self { options, script: rest.next(), arguments: rest.collect(), wrap: None })
    }
}

/// Returns the leading options of `words`, up to and including `--wrap`, and the remaining words.
pub fn parse_options<'a>(mut words: &'a [&'a str]) -> (Vec<SbatchOption>, &'a [&'a str]) {
    let mut options = Vec::new();
    while let Some((word, rest)) = words.split_first()
        && let Some((mut option, needs_value)) = parse_option(word)
    {
        words = rest;
        if needs_value && let Some((value, rest)) = words.split_first() {
            option.value = Some((*value).into());
            words = rest;
        }
        let is_wrap = option.name == "wrap";
        options.push(option);
        if is_wrap {
            break;
        }
    }
    (options, words)
}

/// Also returns whether the next word is the option's value.
fn parse_option(word: &str) -> Option<(SbatchOption, bool)> {
    let create_option =
        |name: &str, value: Option<&str>| SbatchOption { name: name.into(), value: value.map(Into::into) };
    if let Some(long) = word.strip_prefix("--") {
        return Some(match long.split_once('=') {
            Some((name, value)) => (create_option(name, Some(value)), false),
            None => (create_option(long, None), !long.is_empty() && !FLAGS.split(' ').any(|flag| flag == long)),
        });
    }
    let (letter, value) = word.strip_prefix('-')?.split_at_checked(1)?;
    Some(match SHORT_OPTIONS.split(' ').find_map(|entry| entry.strip_prefix(letter)?.strip_prefix('=')) {
        Some(name) if value.is_empty() => (create_option(name, None), true),
        Some(name) => (create_option(name, Some(value)), false),
        None => (create_option(letter, None), false),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_end_at_the_script() {
        let line = SubmitLine::parse("/bin/sbatch --parsable -c4 -t 10 --mem 3G -Q job.sh --mem=9G").unwrap();
        let options: Vec<_> = line.options.iter().map(ToString::to_string).collect();
        assert_eq!(options, ["--parsable", "--cpus-per-task=4", "--time=10", "--mem=3G", "-Q"]);
        assert_eq!(line.script.as_deref(), Some("job.sh"));
        assert_eq!(line.arguments, ["--mem=9G"]);
    }

    #[test]
    fn wrapped_command_is_not_a_script() {
        let line = SubmitLine::parse("sbatch --wrap=bash run.sh -c 4").unwrap();
        assert_eq!(line, SubmitLine { wrap: Some("bash run.sh -c 4".into()), ..SubmitLine::default() });
        assert_eq!(SubmitLine::parse("srun run.sh"), None);
    }
}
