//! Frames round-trip, survive any split, and never panic. Streams keep their bytes and do not block each other.

use bytes::{Bytes, BytesMut};
use openchia_protocol::wire::*;
use proptest::{prelude::*, test_runner::RngSeed};
use tokio::io::AsyncWriteExt;

fn bytes(most: usize) -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(any::<u8>(), 0..most)
}

fn frame() -> impl Strategy<Value = Frame> {
    let headers = || prop::collection::vec((".{0,8}", bytes(20).prop_map(Bytes::from)), 0..4);
    let request = (any::<bool>(), ".{0,8}", ".{0,20}", headers(), any::<Option<u64>>()).prop_map(
        |(tls, method, target, headers, length)| {
            Opening::Request(RequestHead { tls, method, authority: "a.example".into(), target, headers, length })
        },
    );
    let opening = prop_oneof![
        request,
        Just(Opening::Stdio),
        (".{0,20}", any::<bool>()).prop_map(|(path, executable)| Opening::Output { path, executable })
    ];
    let plan = prop::collection::vec(bytes(10), 0..4).prop_map(|words| {
        Control::Prepare(
            Plan {
                command: words.into_iter().map(std::os::unix::ffi::OsStringExt::from_vec).collect(),
                ..Plan::default()
            }
            .into(),
        )
    });
    let control = prop_oneof![
        plan,
        any::<u32>().prop_map(|version| Control::Hello { version }),
        any::<bool>().prop_map(|force| Control::Stop { force })
    ];
    let stream = || prop_oneof![1..4_u32, any::<u32>()];
    prop_oneof![
        control.prop_map(Frame::Control),
        (stream(), opening).prop_map(|(stream, opening)| Frame::Open { stream, opening }),
        (stream(), any::<u16>(), headers())
            .prop_map(|(stream, status, headers)| Frame::Reply { stream, head: ResponseHead { status, headers } }),
        (stream(), bytes(300)).prop_map(|(stream, bytes)| Frame::Data { stream, bytes: bytes.into() }),
        (stream(), any::<Option<String>>()).prop_map(|(stream, error)| Frame::End { stream, error }),
        (stream(), any::<u32>()).prop_map(|(stream, bytes)| Frame::Credit { stream, bytes }),
        stream().prop_map(|stream| Frame::Cancel { stream }),
    ]
}

fn encoded(frames: &[Frame]) -> BytesMut {
    let mut out = BytesMut::new();
    frames.iter().for_each(|frame| frame.encode(&mut out));
    out
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn frames_round_trip_however_the_bytes_are_split(frames in prop::collection::vec(frame(), 0..12), sizes in prop::collection::vec(1..40_usize, 1..9)) {
        let (mut rest, mut input, mut decoded) = (encoded(&frames), BytesMut::new(), Vec::new());
        for size in sizes.iter().cycle() {
            input.unsplit(rest.split_to(rest.len().min(*size)));
            decoded.extend(std::iter::from_fn(|| Frame::decode(&mut input, MAX_FRAME_BYTES).unwrap()));
            if rest.is_empty() {
                break;
            }
        }
        prop_assert_eq!(decoded, frames);
        prop_assert!(input.is_empty());
    }

    #[test]
    fn an_arbitrary_payload_is_taken_whole_or_refused(payload in bytes(60), tag in 0..3_u8) {
        let mut input: BytesMut = [&(payload.len() as u32 + 1).to_be_bytes()[..], &[tag], &payload].concat()[..].into();
        prop_assert!(matches!(Frame::decode(&mut input, MAX_FRAME_BYTES), Ok(Some(_)) | Err(Violation::Malformed)));
        prop_assert!(input.is_empty());
    }

    #[test]
    fn arbitrary_frames_and_bytes_end_a_link_without_a_panic(frames in prop::collection::vec(frame(), 0..12), noise in bytes(40)) {
        let input = [&encoded(&frames)[..], &noise].concat();
        let ended = tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            let mut link = Link::new(Side::Host, std::io::Cursor::new(input), tokio::io::sink());
            loop {
                if let Err(broken) = link.next().await {
                    break broken;
                }
            }
        });
        prop_assert!(matches!(ended, Broken::Closed | Broken::Violation(_)));
    }
}

#[tokio::test]
async fn many_streams_keep_their_bytes_while_one_is_never_read() {
    let ((host_reads, worker_writes), (worker_reads, host_writes)) = (tokio::io::duplex(1000), tokio::io::duplex(777));
    let (mut host, mut worker) =
        (Link::new(Side::Host, host_reads, host_writes), Link::new(Side::Worker, worker_reads, worker_writes));
    let handle = worker.handle();
    tokio::spawn(async move { worker.next().await.is_ok() });
    tokio::spawn(async move {
        let mut unread = Vec::new();
        while let Ok(Event::Opened(opening, mut to, mut from)) = host.next().await {
            if opening == Opening::Stderr {
                unread.push((to, from));
                continue;
            }
            tokio::spawn(async move {
                while let Some(bytes) = from.next().await.unwrap() {
                    to.send(&bytes).await.unwrap();
                }
                to.finish();
            });
        }
    });

    let (mut stalled, _kept) = handle.open(Opening::Stderr).await;
    let stalled = tokio::spawn(async move { stalled.send(&vec![0; 1 << 20]).await });
    let mut echoes = tokio::task::JoinSet::new();
    for number in 0..20_u8 {
        let (mut to, mut from) = handle.open(Opening::Stdio).await;
        let sent: Vec<u8> = (0..300_000_u32).map(|at| (at % 251) as u8 ^ number).collect();
        echoes.spawn(async move {
            to.send(&sent).await.unwrap();
            to.finish();
            let mut echoed = Vec::new();
            while let Some(bytes) = from.next().await.unwrap() {
                echoed.extend(bytes);
            }
            echoed == sent
        });
    }
    assert!(echoes.join_all().await.into_iter().all(|same| same));
    assert!(!stalled.is_finished(), "it should be waiting for credit");
}

#[tokio::test]
async fn a_stream_that_is_cut_off_does_not_look_complete() {
    let (reader, mut writer) = tokio::io::duplex(1000);
    let frames = [Frame::Open { stream: 1, opening: Opening::Stdio }, Frame::Data { stream: 1, bytes: "half".into() }];
    writer.write_all(&encoded(&frames)).await.unwrap();
    drop(writer);
    let mut link = Link::new(Side::Host, reader, tokio::io::sink());
    let Ok(Event::Opened(_, _to, mut from)) = link.next().await else { panic!("no stream") };
    assert!(matches!(link.next().await, Err(Broken::Closed)));
    drop(link);
    assert_eq!(from.next().await, Ok(Some("half".into())));
    assert!(from.next().await.is_err());
}
