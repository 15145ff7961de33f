use super::*;

const CENTRAL: &str = "CET-1CEST,M3.5.0,M10.5.0/3";

/// Each interval as "start+minutes=value", in UTC, on a host in New York.
fn read_as(kind: Kind, column: Option<&str>, bytes: impl AsRef<[u8]>) -> Result<Vec<String>, String> {
    read_in("EST5EDT,M3.2.0,M11.1.0", kind, column, bytes.as_ref())
}

fn read_in(zone: &str, kind: Kind, column: Option<&str>, bytes: &[u8]) -> Result<Vec<String>, String> {
    let contents = file::read(bytes, kind, column, &TimeZone::posix(zone).unwrap());
    let intervals = contents.map_err(|error| format!("{error:#}"))?.intervals;
    let shown = intervals.iter().map(|series::Interval { span, value }| {
        let minutes = span.end.duration_since(span.start).as_mins();
        format!("{}+{minutes}={}", span.start.strftime("%m-%d %H:%M"), (value * 1e9).round() / 1e9)
    });
    Ok(shown.collect())
}

fn prices(bytes: impl AsRef<[u8]>) -> Vec<String> {
    read_as(Kind::Price, None, bytes).unwrap()
}

fn intensities(bytes: impl AsRef<[u8]>) -> Vec<String> {
    read_as(Kind::CarbonIntensity, None, bytes).unwrap()
}

const PLAIN: &str = "time,price\n2025-05-31T22:00Z,0.30\n2025-05-31T23:00Z,-0.02\n2025-06-01T01:00Z,1.5\n";

#[test]
fn a_row_lasts_for_the_usual_step_and_a_missing_row_is_a_gap() {
    assert_eq!(prices(PLAIN), ["05-31 22:00+60=0.3", "05-31 23:00+60=-0.02", "06-01 01:00+60=1.5"]);
}

#[test]
fn a_time_with_no_zone_is_local_and_days_and_months_are_the_calendars() {
    assert_eq!(
        prices("day,price\n2025-11-01,1\n2025-11-02,2\n"),
        ["11-01 04:00+1440=1", "11-02 04:00+1500=2"]
    );
    assert_eq!(prices("month,price\n2025-01,1\n2025-02,2\n"), ["01-01 05:00+44640=1", "02-01 05:00+40320=2"]);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let german = PLAIN.replace(',', ";").replace('.', ",");
    let utf16: Vec<u8> =
        format!("\u{feff}{}", PLAIN.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(prices(utf16), prices(PLAIN));
    for saved in [
        PLAIN.replace('\n', "\r\n"),
        PLAIN.replace('\n', "\r"),
        PLAIN.replace('\n', ",,\n\n"),
        PLAIN.trim_end().to_owned(),
        format!("\u{feff}sep=;\nPrices;\nExported;2025-06-02\n;\n{german}Mean;0,59\n"),
        format!("{PLAIN}{PLAIN}"),
        PLAIN.replace("time", ""),
        "time,price\n,EUR/MWh\n2025-05-31T22:00Z,300\n2025-05-31T23:00Z,-20\n2025-06-01T01:00Z,1500\n"
            .to_owned(),
        PLAIN.lines().map(|line| format!("\"{}\"\n", line.replace(',', ",\"\"") + "\"\"")).collect(),
        "price,Time (UTC)\n1.5,6/1/2025 1:00\n-0.02,5/31/2025 23:00\n0.3,5/31/2025 22:00\n".to_owned(),
        "Time (UTC+2),EUR/MWh\n2025-06-01 00:00,300\n2025-06-01 01:00,-20\n2025-06-01 03:00,\"1,500.00\"\n"
            .to_owned(),
    ] {
        assert_eq!(prices(&saved), prices(PLAIN), "{saved}");
    }
}

#[test]
fn electricity_maps_gives_the_life_cycles_intensity_in_utc() {
    for titles in [
        "Carbon intensity gCO₂eq/kWh (direct),Carbon intensity gCO₂eq/kWh (Life cycle)",
        "Carbon Intensity gCO?eq/kWh (direct),Carbon Intensity gCO?eq/kWh (LCA)",
    ] {
        let file = format!(
            "Datetime (UTC),Country,{titles},Low Carbon Percentage\n\
             2025-05-31 23:00:00,Germany,250,300,61\n2025-06-01 00:00:00,Germany,150,200.5,70\n"
        );
        assert_eq!(intensities(&file), ["05-31 23:00+60=300", "06-01 00:00+60=200.5"]);
        assert_eq!(read_as(Kind::CarbonIntensity, Some("direct"), &file).unwrap()[0], "05-31 23:00+60=250");
    }
}

#[test]
fn neso_gives_half_hours_in_utc() {
    let file = "DATETIME,GAS,CARBON_INTENSITY,LOW_CARBON\n2025-06-01T00:00:00,4100,98.0,9000\n2025-06-01T00:30:00,4000,95.0,9100\n";
    assert_eq!(intensities(file), ["06-01 00:00+30=98", "06-01 00:30+30=95"]);
}

#[test]
fn rte_gives_paris_time_in_latin_1() {
    let file = |rows: &[(&str, &str)]| {
        let rows: String =
            rows.iter().map(|(time, value)| format!("France\t{time}\t41000\t{value}\t\n")).collect();
        let text = format!(
            "Périmètre\tDate\tHeures\tConsommation\tTaux de Co2\n{rows}RTE ne pourra être tenu responsable.\n"
        );
        intensities(Vec::from_iter(text.chars().map(|letter| u8::try_from(letter).unwrap())))
    };
    let quarters = [("2025-06-01\t00:00", "18"), ("2025-06-01\t00:15", "17"), ("2025-06-01\t00:30", "ND")];
    assert_eq!(file(&quarters), ["05-31 22:00+15=18", "05-31 22:15+15=17"]);
    let halves = [("2025-10-26\t02:00", "18"), ("2025-10-26\t02:15", ""), ("2025-10-26\t02:30", "19")];
    assert_eq!(
        file(&halves),
        ["10-26 00:00+30=18", "10-26 00:30+30=19", "10-26 01:00+30=18", "10-26 01:30+30=19"]
    );
    let portal = "Date;Heure;Date et Heure;Taux de CO2 (g/kWh)\n\
        2025-06-01;00:15;2025-06-01T00:15:00+02:00;17\n2025-06-01;00:00;2025-06-01T00:00:00+02:00;18\n";
    assert_eq!(intensities(portal), file(&quarters));
}

#[test]
fn entso_e_gives_the_repeated_hour_twice_and_the_skipped_one_empty() {
    let file = r#""MTU (CET/CEST)","Day-ahead Price [EUR/MWh]","Currency","BZN|DE-LU"
"31.03.2024 01:00 - 31.03.2024 02:00","60","EUR"
"31.03.2024 02:00 - 31.03.2024 03:00","",""
"27.10.2024 02:00 - 27.10.2024 03:00","82.23","EUR"
"27.10.2024 02:00 - 27.10.2024 03:00","80.43","EUR"
"27.10.2024 03:00 - 27.10.2024 04:00","n/e","EUR"
"#;
    assert_eq!(prices(file), ["03-31 00:00+60=0.06", "10-27 00:00+60=0.08223", "10-27 01:00+60=0.08043"]);
}

#[test]
fn entso_e_gives_the_day_first_and_several_sequences() {
    let file = r#""MTU (UTC)","Area","Sequence","Day-ahead Price (EUR/MWh)","Intraday Period (UTC)","Intraday Price (EUR/MWh)"
"01/06/2025 00:00:00 - 01/06/2025 00:15:00","BZN|DE-LU","Sequence 2","99","",""
"01/06/2025 00:00:00 - 01/06/2025 00:15:00","BZN|DE-LU","Sequence 1","10","",""
"26/10/2025 02:45:00 (CEST) - 26/10/2025 02:00:00 (CET)","BZN|DE-LU","Without Sequence","11","",""
"#;
    assert_eq!(prices(file), ["06-01 00:00+15=0.01", "10-26 00:45+15=0.011"]);
}

#[test]
fn smard_gives_german_numbers_and_a_column_for_each_country() {
    let file = "\u{feff}Datum von;Datum bis;Deutschland/Luxemburg [€/MWh] Originalauflösungen;Belgien [€/MWh] Originalauflösungen\n\
        26.10.2025 02:45;26.10.2025 02:00;1.080,50;7,00\n26.10.2025 02:45;26.10.2025 03:00;1.080;7,00\n\
        26.10.2025 03:00;26.10.2025 03:15;-;7,00\n";
    let error = read_as(Kind::Price, None, file).unwrap_err();
    assert!(error.contains("\"Belgien [€/MWh] Originalauflösungen\" with FILE:COLUMN"), "{error}");
    for column in ["deutschland", "3"] {
        let read = read_as(Kind::Price, Some(column), file).unwrap();
        assert_eq!(read, ["10-26 00:45+15=1.0805", "10-26 01:45+15=1.08"]);
    }
}

#[test]
fn an_intensity_is_turned_into_grams_for_a_kwh() {
    for (title, value) in
        [("intensity", "250"), ("kgCO2/MWh", "250"), ("kg CO2e per kWh", "0.25"), ("tCO2/MWh", "0.25")]
    {
        let read = intensities(format!("time,{title}\n2025-06-01T00:00Z,{value}\n2025-06-01T01:00Z,0\n"));
        assert_eq!(read[0], "06-01 00:00+60=250", "{title}");
    }
}

#[test]
fn a_price_in_hundredths_or_for_a_mwh_is_turned_into_one_for_a_kwh() {
    for (title, value) in [
        ("Import price (p/kWh)", "20"),
        ("price_p_per_kwh", "20"),
        ("Preis in ct/kWh", "20"),
        ("prix (c€/kWh)", "20"),
        ("Pris öre/kWh", "20"),
        ("price ¢", "20"),
        ("price (p)", "20"),
        ("GBp/kWh", "20"),
        ("EURct/kWh", "20"),
        ("PriceCents", "20"),
        ("GBP/kWh", "0.2"),
        ("price [cents per MWh]", "20000"),
        ("$/MWh", "200"),
        ("Region C price", "0.2"),
        ("recent price", "0.2"),
        ("Price CT ($/kWh)", "0.2"),
        ("Prezzo ore piene (EUR/kWh)", "0.2"),
    ] {
        let read = prices(format!("time,{title}\n2025-06-01T00:00Z,{value}\n2025-06-01T01:00Z,0\n"));
        assert_eq!(read[0], "06-01 00:00+60=0.2", "{title}");
    }
}

#[test]
fn the_actual_value_and_the_price_of_imports_are_chosen() {
    let imports =
        "time,Intensity (Life cycle),Intensity of import\n2025-06-01T00:00Z,300,40\n2025-06-01T01:00Z,0,0\n";
    assert_eq!(intensities(imports)[0], "06-01 00:00+60=300");
    let octopus = "Period from,Period to,Agile Import price (p/kWh),Agile Export price (p/kWh)\n\
        01/06/2025 00:00,01/06/2025 00:30,20,9\n";
    assert_eq!(prices(octopus), ["06-01 04:00+30=0.2"]);
    for titles in [
        "datetime,forecast,actual,index",
        "Datetime (UTC),Forecast Carbon Intensity (gCO2/kWh),Actual Carbon Intensity (gCO2/kWh),Index",
    ] {
        let file = format!("{titles}\n2025-06-01T00:00:00,90,98,low\n2025-06-01T00:30:00,91,95,low\n");
        assert_eq!(intensities(file), ["06-01 00:00+30=98", "06-01 00:30+30=95"], "{titles}");
    }
}

#[test]
fn what_markets_write_when_the_clocks_change_is_read() {
    let read = |rows: &str| prices(format!("Datum von;Datum bis;Preis\n{rows}"));
    for end in ["30.03.2024 02:00", "31.03.2024 02:00", "31.03.2024 03:00", "31.03.2024 04:00"] {
        let spring = format!(
            "31.03.2024 00:00;31.03.2024 01:00;1\n31.03.2024 01:00;{end};2\n31.03.2024 03:00;31.03.2024 04:00;3\n"
        );
        assert_eq!(read(&spring), ["03-30 23:00+60=1", "03-31 00:00+60=2", "03-31 01:00+60=3"], "{end}");
    }
    let autumn = "27.10.2024 01:00;27.10.2024 2A:00;1\n27.10.2024 2A:00;27.10.2024 2B:00;2\n\
        27.10.2024 2B:00;27.10.2024 03:00;3\n";
    assert_eq!(read(autumn), ["10-26 23:00+60=1", "10-27 00:00+60=2", "10-27 01:00+60=3"]);
}

#[test]
fn an_unusual_rate_gets_a_warning_that_names_its_likely_unit() {
    let doubts = |price: f64, intensity: f64, currency: Option<&str>| {
        let [price, carbon_intensity] = [price, intensity].map(|rate| Some(Rate::Flat(rate)));
        Rates { price, carbon_intensity, pue: None, currency: currency.map(String::from) }.doubts().join("\n")
    };
    for (price, intensity, currency) in [
        (0.28, 380.0, None),
        (0.0, 0.0, None),
        (-0.02, 9.0, None),
        (28.0, 450.0, Some("JPY")),
        (2.5, 20.0, Some("kr")),
    ] {
        assert_eq!(doubts(price, intensity, currency), "");
    }
    for (price, intensity, currency, unit) in [
        (28.0, 380.0, Some("EUR"), "in cents or pence"),
        (280.0, 380.0, None, "for a MWh"),
        (1500.0, 380.0, Some("DKK"), "for a MWh"),
        (0.000_28, 380.0, None, "for a Wh"),
        (0.28, 0.38, None, "in kg"),
        (0.28, 380_000.0, None, "for a MWh"),
    ] {
        assert!(doubts(price, intensity, currency).contains(unit), "{price}, {intensity}");
    }
}

#[test]
fn what_cannot_be_read_for_sure_is_refused_with_its_line_and_cause() {
    for (file, cause) in [
        (&*PLAIN.replace("1.5", "1,5"), "line 4: 3 fields where the header has 2"),
        (
            &PLAIN.replace("\n2025-06-01T01", "\r\n\r\n2025-06-31T01"),
            "line 5: the time is \"2025-06-31T01:00Z\"",
        ),
        (&PLAIN.replace("1.5", "free"), "line 4: the price is \"free\"; it should be a number"),
        (&PLAIN.replace("T23", "T22"), "lines 2 and 3 give different values"),
        (&PLAIN.replace("price", "carbon intensity"), "line 1: no column holds a price"),
        ("time;price\n2025-06-01;1.080\n2025-06-02;2\n", "line 2: the price is \"1.080\"; its separator"),
        (
            "time,price\n01/06/2025 00:00,1\n01/06/2025 01:00,2\n",
            "line 2: the time is \"01/06/2025 00:00\"; the day or",
        ),
        ("time,price\n2025-03-30 01:00,1\n2025-03-30 02:00,2\n", "line 3: the clocks skipped"),
        ("time,price\n2025-06-01,1\n", "line 2: one row does not show"),
        ("from,to,price\n2025-06-01,2025-06-03,1\n2025-06-02,2025-06-03,2\n", "lines 2 and 3 overlap"),
        (PLAIN.split_once('\n').unwrap().1, "there is no header"),
        (&PLAIN.replace("0.30", "inf"), "line 2: the price is \"inf\""),
        ("time,price\n45808.96,0.3\n", "line 2 is \"45808.96,0.3\"; it should be a time"),
        ("PK\x03\x04", "it is a workbook"),
    ] {
        let error = read_in(CENTRAL, Kind::Price, None, file.as_bytes()).unwrap_err();
        assert!(error.starts_with(cause), "{file}: {error}");
    }
}
