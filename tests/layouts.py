"""Small datasets in the published layouts, with made-up content."""

import json

from benchmarks.media import make_gif, make_video, write_srt

EPISODE = "Show_1_ep1"
FILM_CLIPS = ["tt1.sf-000100.ef-000119.video.mp4", "tt1.sf-000120.ef-000139.video.mp4"]


def make_pororoqa(root, lines=("one ", "", "three "), episodes=(EPISODE,)):
    folder = root / "Scenes_Dialogues/Show_1" / EPISODE
    for scene in range(1, len(lines) + 1):
        make_gif(folder / f"{scene}.gif", 4, seed=scene, delays=[100, 100, 100, 100 * scene])
    (folder / "subtitles.txt").write_text("".join(f"{line}\n" for line in lines))
    options = {f"answer{index}": f"option {index}" for index in range(5)}
    records = [
        {"qid": n, "question": "which one?", "correct_idx": 3, "video_name": name, **options}
        for n, name in enumerate(episodes)
    ]
    (root / "qa.json").write_text(json.dumps({"PororoQA": records}))
    return folder


def make_movieqa(root):
    """The film runs at 10 frames a second from 1 s, so its two clips span 11 to 13 s and 13 to 15 s."""
    for seed, name in enumerate(FILM_CLIPS):
        make_video(root / "story/video_clips/tt1" / name, seed=seed)
    cues = [
        (5, 6, "before"),
        (10.2, 12, "<i>starts early</i>"),
        (12.5, 13.3, "ends late"),
        (12.9, 14.1, "second clip"),
        (14.9, 16, "after"),
    ]
    write_srt(root / "story/subtt/tt1.srt", cues)
    (root / "story/matidx").mkdir()
    (root / "story/matidx/tt1.matidx").write_text("".join(f"{frame} {1 + frame / 10:.3f}\n" for frame in range(200)))
    common = {"imdb_key": "tt1", "question": "Who ends late?", "answers": list("ABCDE")}
    records = [
        {"qid": "train:4", "correct_index": 2, "video_clips": FILM_CLIPS[::-1], **common},
        {"qid": "test:9", "correct_index": None, "video_clips": FILM_CLIPS[1:], **common},
        {"qid": "val:1", "correct_index": 0, "video_clips": [], **common},
    ]
    (root / "data").mkdir()
    (root / "data/qa.json").write_text(json.dumps(records))


def make_tgif_qa(root):
    tables = {
        "Train_action": [
            "a1\ta2\ta3\ta4\ta5\tanswer\tvid_id\tkey",
            'g1\tWhat?\trun\t"say ""no"""\tnull\tsit\tnod\t4\tACTION1\t7',
        ],
        "Test_count": ["answer\tvid_id\tkey", "g1\tHow many?\t0\tCOUNT1\t7", "g2\tHow many?\t10\tCOUNT2\t8"],
        "Test_frameqa": ["answer\ttype\tvid_id\tkey\tdescription", "g2\twhat colour?\tred\t2\tFRAMEQA1\t8\ta secret"],
    }
    (root / "dataset").mkdir(parents=True)
    for name, rows in tables.items():
        (root / f"dataset/{name}_question.csv").write_text("gif_name\tquestion\t" + "\r\n".join(rows) + "\r\n")
    for seed in (1, 2):
        make_gif(root / f"gifs/g{seed}.gif", seed=seed)
