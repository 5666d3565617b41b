use std::fs;
use std::path::PathBuf;

use image::{Rgb, RgbImage};
use serde::Deserialize;
use tempfile::{TempDir, tempdir};
use tensorjack_nn::ImageProcessor;
use tensorjack_train::{Dataset, ImageFolder, Records};

use crate::{Result, assert_fails, cpu};

#[derive(Debug, Clone, PartialEq, Deserialize)]
struct Review {
    text: String,
    label: Option<u8>,
}

fn file(folder: &TempDir, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.path().join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, contents).unwrap();
    path
}

fn assert_reviews(records: &Records<Review>, last_place: &str) {
    let read = Vec::from_iter(records.iter().map(|it| (&*it.text, it.label)));
    assert_eq!(read, [("a \"b\",\nc", Some(1)), ("5\" é", None)]);
    assert!(
        records.place(1).ends_with(last_place),
        "{}",
        records.place(1)
    );
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() -> Result {
    let (folder, text) = (
        tempdir()?,
        "id, text ,label\n0,\"a \"\"b\"\",\nc\",1\n\n1,5\" é,\n",
    );
    let utf16 = Vec::from_iter(
        format!("\u{feff}{text}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes),
    );
    for bytes in [
        text.into(),
        text.trim().into(),
        format!("\u{feff}{text}").replace('\n', "\r\n").into_bytes(),
        utf16,
    ] {
        assert_reviews(
            &Records::from_csv(file(&folder, "a.csv", bytes), b',')?,
            "a.csv, line 5",
        );
    }
    Ok(())
}

#[test]
fn a_bad_row_is_named_by_its_line() -> Result {
    let folder = tempdir()?;
    let read = |text: &str| Records::<Review>::from_csv(file(&folder, "a.csv", text), b',');
    for (row, words) in [
        ("x,many", r#"label is "many": invalid digit"#),
        ("x,1,2", "it has 3 cells, and the header has 2"),
        ("\"x,1\ny,2", "a quoted cell does not end"),
        ("\"x,1\n\"y\",2", "a quoted cell does not end"),
    ] {
        assert_fails(
            read(&format!("text,label\n\"a\nb\",1\n  \n{row}\n")),
            &format!("a.csv, line 5: {words}"),
        );
    }
    assert_fails(
        read("text;label\na;1\n"),
        r#"missing field `text`; the columns are ["text;label"]"#,
    );
    assert_fails(read("text,label\n"), "it has no records");
    Ok(())
}

#[test]
fn json_lines_are_read_or_named() -> Result {
    let (folder, first) = (
        tempdir()?,
        r#"{"text": "a \"b\",\nc", "label": 1, "id": []}"#,
    );
    let read = |last: &str| {
        Records::<Review>::from_jsonl(file(&folder, "a.jsonl", format!("{first}\r\n \r\n{last}")))
    };
    assert_reviews(&read("\u{feff}{\"text\": \"5\\\" é\"}")?, "a.jsonl, line 3");
    assert_fails(
        read(r#"{"text": "a", "label": 256}"#),
        "a.jsonl, line 3: label: invalid value: integer `256`",
    );
    assert_fails(
        read(r#"{"text": "a"} {}"#),
        "line 3: trailing characters at column 15",
    );
    let checked = read(r#"{"text": "a"}"#)?.map(|it| Ok(it.label.ok_or("it has no label")?));
    assert_eq!(checked.example(0)?, 1);
    assert_fails(checked.example(1), "a.jsonl, line 3: it has no label");
    Ok(())
}

#[test]
fn parquet_from_pyarrow_is_read_or_named() -> Result {
    #[derive(Debug, Deserialize)]
    struct Image {
        bytes: Vec<u8>,
    }
    #[derive(Debug, Deserialize)]
    struct Row {
        text: String,
        label: Option<i32>,
        values: Vec<f32>,
        image: Image,
        price: f64,
        time: u64,
    }
    let (folder, bytes) = (tempdir()?, include_bytes!("data/rows.parquet"));
    let path = file(&folder, "a.parquet", bytes);
    let records = Records::<Row>::from_parquet(&path)?;
    let rows = Vec::from_iter(
        records
            .iter()
            .map(|it| (&*it.text, it.label, &*it.values, it.image.bytes[2])),
    );
    assert_eq!(
        rows,
        [
            ("théâtre", Some(7), &[0.5, f32::INFINITY][..], 0),
            ("b", None, &[], 1),
            ("c", Some(-1), &[2.0], 2)
        ]
    );
    assert!(
        records
            .iter()
            .all(|it| it.price == -1.25 && it.time == 2_000_000_000)
    );
    assert_fails(
        Records::<Review>::from_parquet(&path),
        "a.parquet, row 3: label: invalid value",
    );
    let cut = file(&folder, "cut.parquet", &bytes[..bytes.len() - 9]);
    assert_fails(
        Records::<Row>::from_parquet(cut),
        "cut.parquet: cannot read it as Parquet",
    );
    Ok(())
}

#[test]
fn images_get_the_class_of_their_folder() -> Result {
    let folder = tempdir()?;
    // Only the middle third has the level, so another crop would show.
    for (name, level) in [
        ("dog/old/a.PNG", 51),
        ("cat/b.png", 102),
        ("dog/z.jpg", 153),
    ] {
        let image = RgbImage::from_fn(6, 2, |x, _| {
            Rgb(if x / 2 == 1 { [level, 0, 255] } else { [9; 3] })
        });
        image.save_with_format(file(&folder, name, ""), image::ImageFormat::Png)?;
    }
    for name in [
        "dog/._a.png",
        "dog/Thumbs.db",
        ".cache/a.png",
        "__MACOSX/a.png",
        "README.md",
    ] {
        file(&folder, name, "");
    }
    let processor = ImageProcessor::new(2, [0.0, 0.5, 0.0], [1.0, 0.25, 2.0])?;
    let open = || ImageFolder::open(&folder, processor.clone(), &cpu());
    let images = open()?;
    assert_eq!(
        (images.len(), images.classes()),
        (3, &["cat".to_owned(), "dog".into()][..])
    );
    for (index, (red, expected)) in [(0.4, 0), (0.2, 1), (0.6, 1)].into_iter().enumerate() {
        let (pixels, class) = images.example(index)?;
        assert_eq!((pixels.shape(), class), (&[3, 2, 2][..], expected));
        assert_eq!(
            pixels.to_vec::<f32>()?,
            [[red; 4], [-2.0; 4], [0.5; 4]].concat()
        );
    }
    let decoded = processor.decode(&fs::read(images.place(0))?, &cpu())?;
    assert_eq!(
        decoded.to_vec::<f32>()?,
        images.example(0)?.0.to_vec::<f32>()?
    );

    file(&folder, "cat/b.png", "damaged");
    assert_fails(images.example(0), "b.png: it is not a JPEG or a PNG");
    for (name, words) in [
        ("dog/c.webp", "only JPEG and PNG"),
        ("c.png", "no class's folder"),
        ("cow/a.txt", "cow: this class has no images"),
    ] {
        let path = file(&folder, name, "");
        assert_fails(open(), words);
        fs::remove_file(path)?;
    }
    Ok(())
}
