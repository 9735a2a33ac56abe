//! The child process that runs a script. Its environment is empty, and the JavaScript engine exposes no I/O.

use std::{
    io::{self, Read, Write},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rquickjs::{
    Atom, CatchResultExt, CaughtError, Coerced, Context, Ctx, Function, Object, Runtime, Value, context::EvalOptions,
};
use rustix::{
    process::{Resource, Rlimit, setrlimit},
    time::{ClockId, clock_gettime},
};

use super::{STATUS_FAILED, STATUS_FATAL, read_field, write_field};

/// The limit for one message. It counts CPU time, so that load on the machine cannot fail a message.
const CPU_TIME_LIMIT: Duration = Duration::from_millis(250);
const MAX_HEAP_BYTES: usize = 64 << 20;
const MAX_STACK_BYTES: usize = 512 << 10;
/// After this delay a partial response is sent, so that the parent can distinguish a slow batch from a hung child.
const MAX_RESPONSE_DELAY: Duration = Duration::from_secs(1);
const MAX_ERROR_BYTES: usize = 500;

/// Shared between the thread that runs the script and the thread that enforces `CPU_TIME_LIMIT`.
static PROGRESS: Mutex<Progress> = Mutex::new(Progress { response: Vec::new(), epoch: 0 });

struct Progress {
    /// The encoded results that have not been sent.
    response: Vec<u8>,
    /// Incremented before and after each call into the script, so it is odd during a call.
    epoch: u64,
}

fn read_frame() -> io::Result<Vec<u8>> {
    let mut input = io::stdin().lock();
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_le_bytes(length) as usize];
    input.read_exact(&mut frame).map(|()| frame)
}

fn write_response(response: &mut Vec<u8>) -> io::Result<()> {
    let mut frame = Vec::new();
    let mut output = io::stdout().lock();
    write_field(&mut frame, Some(&std::mem::take(response)));
    output.write_all(&frame).and_then(|()| output.flush())
}

fn encode_error(response: &mut Vec<u8>, status_code: u8, reason: &str) {
    response.push(status_code);
    write_field(response, Some(&reason.as_bytes()[..reason.floor_char_boundary(MAX_ERROR_BYTES)]));
}

/// Exits the process when one call exceeds `CPU_TIME_LIMIT`, even inside a built-in function of the engine.
fn enforce_cpu_limit() {
    let get_cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
    let mut observed_epoch = 0;
    let mut start_cpu_time = get_cpu_time();
    loop {
        std::thread::sleep(CPU_TIME_LIMIT / 10);
        let Progress { response, epoch } = &mut *PROGRESS.lock();
        if *epoch != observed_epoch || epoch.is_multiple_of(2) {
            observed_epoch = *epoch;
            start_cpu_time = get_cpu_time();
        } else if get_cpu_time() - start_cpu_time > CPU_TIME_LIMIT {
            encode_error(response, STATUS_FATAL, &format!("the script ran for over {CPU_TIME_LIMIT:?} of CPU time"));
            write_response(response).ok();
            std::process::exit(1);
        }
    }
}

fn run_with_cpu_limit<T>(call: impl FnOnce() -> T) -> T {
    PROGRESS.lock().epoch += 1;
    let result = call();
    PROGRESS.lock().epoch += 1;
    result
}

fn format_exception(error: CaughtError) -> String {
    match error {
        CaughtError::Exception(exception) => {
            let name = exception.get::<_, String>("name").unwrap_or_default();
            let stack = exception.stack().unwrap_or_default();
            let location = stack
                .lines()
                .find_map(|line| line.split_once("script:"))
                .map(|(_, location)| format!(" (at {})", location.trim_end_matches(')')));
            format!("{name}: {}{}", exception.message().unwrap_or_default(), location.unwrap_or_default())
        }
        CaughtError::Value(value) if !value.is_null() => {
            format!("uncaught value {}", value.get::<Coerced<String>>().map(|text| text.0).unwrap_or_default())
        }
        // The engine throws null when it cannot allocate an Error object.
        _ => "out of memory".into(),
    }
}

struct LoadedScript<'js> {
    ctx: Ctx<'js>,
    function: Function<'js>,
    field_names: [Atom<'js>; 5],
}

impl<'js> LoadedScript<'js> {
    fn new(ctx: Ctx<'js>, source: &[u8]) -> Result<Self, String> {
        let mut options = EvalOptions::default();
        options.strict = false;
        options.filename = Some("script".into());
        let source = source.strip_prefix(b"\xef\xbb\xbf").unwrap_or(source);
        ctx.eval_with_options::<(), _>(source, options).catch(&ctx).map_err(format_exception)?;
        let function = ctx.eval("match").map_err(|_| "the script must define function match(message)")?;
        let field_names = ["topic", "key", "tag", "body", "properties"]
            .map(|name| Atom::from_str(ctx.clone(), name).expect("a field name fits within MAX_HEAP_BYTES"));
        Ok(Self { ctx, function, field_names })
    }

    fn create_string(&self, bytes: Option<&[u8]>) -> rquickjs::Result<Value<'js>> {
        let create_value =
            |bytes| rquickjs::String::from_str(self.ctx.clone(), &String::from_utf8_lossy(bytes)).map(Value::from);
        bytes.map_or(Ok(Value::new_null(self.ctx.clone())), create_value)
    }

    fn call_match(&self, fields: &[Option<&[u8]>]) -> rquickjs::Result<Value<'js>> {
        let message = Object::new(self.ctx.clone())?;
        let properties = Object::new(self.ctx.clone())?;
        for (name, field) in self.field_names.iter().zip(&fields[..4]) {
            message.set(name.clone(), self.create_string(*field)?)?;
        }
        for pair in fields[4..].chunks(2) {
            properties.set(&*String::from_utf8_lossy(pair[0].unwrap_or_default()), self.create_string(pair[1])?)?;
        }
        message.set(self.field_names[4].clone(), properties)?;
        self.function.call((message,))
    }

    /// Returns whether the message matches, or the formatted exception.
    fn evaluate_message(&self, fields: &[Option<&[u8]>]) -> Result<bool, String> {
        let result = self.call_match(fields).catch(&self.ctx).map_err(format_exception)?;
        if result.is_promise() {
            return Err("match must return true or false, and cannot be async".into());
        }
        Ok(result.get::<Coerced<bool>>().is_ok_and(|boolean| boolean.0))
    }
}

/// A frame of messages, and the `offset` of the first that has not been evaluated.
struct Request {
    frame: Vec<u8>,
    offset: usize,
    received_at: Instant,
}

/// Evaluates messages until the script throws. The caller then creates a new JavaScript runtime.
fn serve_requests(script: &LoadedScript, request: &mut Request) -> io::Result<()> {
    let mut is_runtime_fresh = true;
    loop {
        if request.offset == request.frame.len() || request.received_at.elapsed() > MAX_RESPONSE_DELAY {
            write_response(&mut PROGRESS.lock().response)?;
            *request = Request { frame: read_frame()?, offset: 0, received_at: Instant::now() };
        }
        let mut remaining = &request.frame[request.offset..];
        let mut fields = Vec::with_capacity(24);
        fields.extend((0..4).map(|_| read_field(&mut remaining)));
        while let Some(name) = read_field(&mut remaining) {
            fields.extend([Some(name), read_field(&mut remaining)]);
        }
        let result = run_with_cpu_limit(|| script.evaluate_message(&fields));
        match &result {
            Ok(matched) => PROGRESS.lock().response.push(u8::from(*matched)),
            // State from earlier messages may be the cause, so the message is first retried in a new runtime.
            Err(_) if !is_runtime_fresh => return Ok(()),
            Err(reason) => encode_error(&mut PROGRESS.lock().response, STATUS_FAILED, reason),
        }
        request.offset = request.frame.len() - remaining.len();
        is_runtime_fresh = false;
        if result.is_err() {
            return Ok(());
        }
    }
}

/// Serves the parent's requests on standard input and output until the input is closed.
pub fn run_host() -> io::Result<()> {
    for (resource, limit) in [(Resource::Data, MAX_HEAP_BYTES as u64 * 12), (Resource::Core, 0), (Resource::Nofile, 0)]
    {
        setrlimit(resource, Rlimit { current: Some(limit), maximum: Some(limit) })?;
    }
    std::thread::spawn(enforce_cpu_limit);
    let source = read_frame()?;
    let mut request = Request { frame: Vec::new(), offset: 0, received_at: Instant::now() };
    loop {
        let runtime = Runtime::new().map_err(io::Error::other)?;
        runtime.set_memory_limit(MAX_HEAP_BYTES);
        runtime.set_max_stack_size(MAX_STACK_BYTES);
        Context::full(&runtime).map_err(io::Error::other)?.with(|ctx| {
            match run_with_cpu_limit(|| LoadedScript::new(ctx, &source)) {
                Ok(script) => serve_requests(&script, &mut request),
                Err(reason) => {
                    let response = &mut PROGRESS.lock().response;
                    encode_error(response, STATUS_FATAL, &reason);
                    write_response(response).and(Err(io::Error::other(reason)))
                }
            }
        })?;
    }
}
