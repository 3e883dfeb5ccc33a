fn main() -> std::process::ExitCode {
    jobherald::main()
}
