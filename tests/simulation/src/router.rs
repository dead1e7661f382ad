//! A router's process: real placement and real sequences, under stand-ins for `dispatch` and `sequence::shell`.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_protocol::{Command, Member, Peer, Progress, Refusal, Request};
use baton_router::placement::{Placement, Ticket, Verdict};
use baton_router::sequence::{Action, Event, Failure, Sequence, StreamId};

use super::client::Client;
use super::env::{Bug, Env, Tick};
use super::network::{Message, Socket};

const RECONNECT_PAUSE: Tick = 3;
const CACHE_RECONNECT_PAUSE: Tick = 20;

pub(super) struct Router {
    peer: Peer,
    placement: Placement,
    /// Whether placement has had any input since it last assigned.
    changed: bool,
    watches: Vec<Watch>,
    /// By serial.
    tasks: BTreeMap<u64, Task>,
    serial: u64,
    /// For the world to judge.
    pub(super) failures: Vec<(Client, Failure)>,
}

struct Watch {
    worker: Peer,
    /// The stream of its loads, or when to open another.
    link: Result<Socket, Tick>,
    /// The same for its cache events, which are followed while that stream lasts.
    cache: Result<Socket, Tick>,
}

struct Task {
    client: Client,
    ticket: Ticket,
    sequence: Sequence,
    /// They wait for the task's next turn, so some are stale by the time that it reads them.
    verdicts: Vec<(Ticket, Verdict)>,
    sockets: Vec<(StreamId, Socket)>,
    reader_behind: bool,
    end: Option<Result<(), Failure>>,
}

impl Router {
    pub(super) fn new(peer: Peer, placement: Placement) -> Self {
        let (watches, tasks, failures) = Default::default();
        Self { peer, placement, changed: false, watches, tasks, serial: 0, failures }
    }

    pub(super) fn admit(&mut self, env: &mut Env, mut client: Client) {
        let mut arrival_us = env.next_arrival_us();
        if env.planted == Some(Bug::NewestFirst) {
            arrival_us = u64::from(u32::MAX) - arrival_us;
        }
        if env.planted == Some(Bug::NoTurns) {
            client.namespace.tenant.clear();
        }
        for choice in client.into_choices() {
            if env.planted == Some(Bug::NoTurns) {
                arrival_us = env.next_arrival_us();
            }
            self.admit_choice(choice, arrival_us);
        }
    }

    fn admit_choice(&mut self, client: Client, arrival_us: u64) {
        self.serial += 1;
        let (job, ticket) = (client.job(), Ticket { arrival_us, serial: self.serial, attempt: 0 });
        self.placement.enqueue(ticket, job.need(&[]));
        self.changed = true;
        // Simulated links that die together time out together.
        let (sequence, verdicts, sockets) = (Sequence::new(job, ticket, Duration::ZERO), Vec::new(), Vec::new());
        let task = Task { client, ticket, sequence, verdicts, sockets, reader_behind: false, end: None };
        self.tasks.insert(self.serial, task);
    }

    pub(super) fn set_members(&mut self, members: &[Member]) {
        self.placement.set_members(members);
        self.changed = true;
        for member in members {
            if self.watches.iter().all(|watch| watch.worker != member.peer) {
                self.watches.push(Watch { worker: member.peer, link: Err(0), cache: Err(0) });
            }
        }
    }

    pub(super) fn has_requests(&self) -> bool {
        !self.tasks.is_empty()
    }

    pub(super) fn clients(&self) -> impl Iterator<Item = &Client> {
        self.tasks.values().map(|task| &task.client)
    }

    pub(super) fn needs_weights_of(&self, worker: Peer) -> bool {
        self.placement.needs_weights_of(worker)
    }

    pub(super) fn is_clean(&self) -> bool {
        self.placement.is_idle()
    }

    pub(super) fn tick(&mut self, env: &mut Env) {
        let mut watches = std::mem::take(&mut self.watches);
        watches.retain_mut(|watch| self.watch(env, watch));
        self.watches = watches;
        if self.tasks.is_empty() {
            return;
        }

        let mut tasks = std::mem::take(&mut self.tasks);
        for (_, task) in tasks.extract_if(.., |_, task| !self.run(env, task)).collect::<Vec<_>>() {
            self.retire(env, task);
        }
        self.tasks = tasks;

        // Only a worker's pause ends without any input.
        if std::mem::take(&mut self.changed) || env.tick.is_multiple_of(4) {
            for (ticket, reason) in self.placement.expire(env.now()) {
                self.tell(ticket, Verdict::Unplaced(reason));
            }
            for (ticket, assignment) in self.placement.assign(env.now()) {
                if let Some(holder) = assignment.holder {
                    env.note("holder named", format_args!("{} for {ticket:?}", holder.peer.address));
                }
                self.tell(ticket, Verdict::Assigned(assignment.into()));
            }
        }
    }

    fn tell(&mut self, ticket: Ticket, verdict: Verdict) {
        self.tasks.get_mut(&ticket.serial).expect("a ticket outlived its sequence").verdicts.push((ticket, verdict));
    }

    /// Says whether to go on watching.
    fn watch(&mut self, env: &mut Env, Watch { worker, link, cache }: &mut Watch) -> bool {
        if link.is_ok() {
            self.watch_cache(env, *worker, cache);
        }
        loop {
            let load = match link.as_mut().map(|socket| socket.recv(env)) {
                Ok(Ok(None)) => return true,
                Ok(Ok(Some(Message::Load(load, weights)))) => {
                    self.placement.set_weights(*worker, Some(weights));
                    Some(load)
                }
                Ok(Ok(Some(other))) => panic!("a worker reported {other:?}"),
                Ok(Err(_)) => {
                    (*link, *cache) = (Err(env.tick + RECONNECT_PAUSE), Err(0));
                    None
                }
                Err(&mut at) if at > env.tick => return true,
                Err(_) => {
                    *link = Ok(Socket::open(env, self.peer, *worker, Request::WatchLoad));
                    return true;
                }
            };
            self.changed = true;
            for ticket in self.placement.set_load(*worker, load) {
                env.note("withdrawal", format_args!("{ticket:?}"));
                self.tell(ticket, Verdict::Withdrawn(*worker));
            }
            if !self.placement.knows(*worker) {
                return false;
            }
        }
    }

    fn watch_cache(&mut self, env: &mut Env, worker: Peer, cache: &mut Result<Socket, Tick>) {
        if cache.as_ref().is_err_and(|&at| at <= env.tick) {
            *cache = Ok(Socket::open(env, self.peer, worker, Request::WatchCache));
        }
        while let Ok(socket) = cache {
            let events = match socket.recv(env) {
                Ok(None) => return,
                // A real stream loses nothing, but the index must survive a worker that skips.
                Ok(Some(Message::Cache(_))) if env.dice.one_in(32) => {
                    env.note("cache events lost", worker.address);
                    continue;
                }
                Ok(Some(Message::Cache(events))) => Some(events),
                Ok(Some(other)) => panic!("a worker's cache reported {other:?}"),
                Err(_) => None,
            };
            if !self.placement.set_cache(worker, events.as_ref()) {
                *cache = Err(env.tick + CACHE_RECONNECT_PAUSE);
            }
        }
    }

    /// Gives a task its turn, and says whether it goes on.
    fn run(&mut self, env: &mut Env, task: &mut Task) -> bool {
        task.client.read(env.tick);
        while let Some(event) = task.next_event(env) {
            let is_token = matches!(event, Event::Progress(_, Progress::Token(_)));
            if let Event::Progress(_, Progress::Refused(Refusal::Preempted)) = event {
                env.note("preemption", format_args!("{:?}", task.ticket));
            }
            task.sequence.handle(env.now(), event);
            let mut steps = 0;
            while let Some(action) = task.sequence.poll_action() {
                steps += usize::from(matches!(action, Action::Update(_) | Action::End(Ok(_))));
                self.act(env, task, action);
            }
            // The tokens after a repeat would follow from the repeat, and rounding may have made that another token.
            assert!(steps == 1 || !is_token, "two workers generated the same position");
        }
        task.end.is_none() && task.client.hangs_up.is_none_or(|at| env.tick < at)
    }

    fn act(&mut self, env: &mut Env, task: &mut Task, action: Action) {
        assert!(task.end.is_none(), "a sequence went on after its end: {action:?}");
        match action {
            Action::Place(order) => {
                self.placement.obey(env.now(), order);
                self.changed = true;
            }
            Action::Open(id, worker, request) => {
                env.note(self.purpose(&request), format_args!("{id:?} of {:?} on {}", task.ticket, worker.address));
                task.sockets.push((id, Socket::open(env, self.peer, worker, *request)));
            }
            Action::Command(id, command) => {
                env.note(if command == Command::Pause { "pause" } else { "resume" }, format_args!("{:?}", task.ticket));
                let (_, socket) = task.sockets.iter().find(|(open, _)| *open == id).expect("a closed stream was used");
                socket.send(env, Message::Command(command));
            }
            Action::Close(id) => task.sockets.retain(|(open, _)| *open != id),
            Action::Update(step) => {
                assert!(step.finish.is_none(), "a sequence finished without ending");
                task.client.check(step);
                task.client.waits_since = env.tick;
            }
            Action::End(last) => {
                assert!(task.sockets.is_empty(), "a sequence ended with a stream open");
                assert!(!last.as_ref().is_ok_and(|step| step.finish.is_none()), "a sequence ended unfinished");
                task.end = Some(last.map(|step| task.client.check(step)));
            }
        }
    }

    fn purpose(&self, request: &Request) -> &'static str {
        let Request::Generate(generate) = request else { return "prefetch" };
        let source = self.placement.members().find(|member| Some(member.peer) == generate.source);
        match source.map(|source| source.role) {
            _ if !generate.moved => "attempt",
            Some(baton_protocol::Role::Decode) => "move with pages",
            _ => "move across fingerprints",
        }
    }

    fn retire(&mut self, env: &mut Env, Task { client, ticket, end, .. }: Task) {
        self.placement.forget(ticket);
        match end {
            Some(Ok(())) => env.note("request finished", format_args!("{ticket:?}")),
            Some(Err(failure)) => self.failures.push((client, failure)),
            // A sequence that has ended must have released its tickets itself.
            None => {
                env.note("hang-up", format_args!("{ticket:?}"));
                self.placement.cancel(ticket);
                self.changed = true;
            }
        }
    }
}

impl Task {
    fn next_event(&mut self, env: &mut Env) -> Option<Event> {
        if self.end.is_some() {
            return None;
        } else if self.reader_behind != self.client.is_behind() {
            self.reader_behind ^= true;
            if !self.reader_behind {
                return Some(Event::ReaderCaughtUp);
            }
            env.note("reader falls behind", format_args!("{:?}", self.ticket));
            return Some(Event::ReaderBehind);
        } else if !self.verdicts.is_empty() && !env.dice.one_in(4) {
            let (ticket, verdict) = self.verdicts.remove(0);
            return Some(Event::Verdict(ticket, verdict));
        }
        for (id, socket) in self.sockets.iter_mut().filter(|_| !self.reader_behind) {
            match socket.recv(env) {
                Ok(None) => {}
                Ok(Some(Message::Progress(progress))) => return Some(Event::Progress(*id, progress)),
                Ok(Some(other)) => panic!("a decode worker sent {other:?}"),
                Err(error) => return Some(Event::Broken(*id, error)),
            }
        }
        self.sequence.deadline().filter(|&deadline| deadline <= env.now()).map(|_| Event::Timeout)
    }
}
