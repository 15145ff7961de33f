//! Just enough HTTP for a scrape: one GET on each connection. A client that is slow or silent blocks
//! only its own thread, and only until its timeout.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

const MOST_CLIENTS: usize = 256;
const LONGEST_REQUEST: usize = 16 << 10;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

/// Reads `HOST:PORT`. Without a host, it is loopback.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse::<u16>() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let found = text.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    found.ok_or_else(|| "give a port, or HOST:PORT such as 0.0.0.0:9877".to_owned())
}

/// Answers each request for /metrics with what `scrape` gives, for ever.
pub fn serve(listener: &TcpListener, scrape: &(dyn Fn() -> Result<String, String> + Sync)) -> ! {
    // Each client's thread has a clone, so this counts them.
    let clients = Arc::new(());
    thread::scope(|scope| {
        loop {
            let Ok((client, _)) = listener.accept() else {
                // Out of descriptors or memory, which lasts until some clients have left.
                thread::sleep(Duration::from_millis(100));
                continue;
            };
            if Arc::strong_count(&clients) <= MOST_CLIENTS {
                let counted = Arc::clone(&clients);
                // Errors are ignored, because they affect only this client.
                let _ = thread::Builder::new().spawn_scoped(scope, move || {
                    let _ = answer(&client, scrape);
                    drop(counted);
                });
            }
        }
    })
}

fn answer(mut client: &TcpStream, scrape: &dyn Fn() -> Result<String, String>) -> io::Result<()> {
    let request = read_request(client)?;
    let mut words = request.split_ascii_whitespace();
    let (method, path) = (words.next(), words.next().and_then(|target| target.split('?').next()));
    let (status, body) = match (method, path) {
        (Some("GET" | "HEAD"), Some("/metrics")) => match scrape() {
            Ok(metrics) => ("200 OK", metrics),
            Err(why) => ("503 Service Unavailable", why + "\n"),
        },
        (Some("GET" | "HEAD"), _) => ("404 Not Found", "The metrics are at /metrics\n".to_owned()),
        _ => ("405 Method Not Allowed\r\nAllow: GET, HEAD", String::new()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if method == Some("HEAD") { "" } else { &body },
    );
    client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    client.write_all(response.as_bytes())?;
    client.shutdown(Shutdown::Write)
}

/// The request, up to the empty line that ends its headers.
fn read_request(mut client: &TcpStream) -> io::Result<String> {
    let deadline = Instant::now() + CLIENT_TIMEOUT;
    let mut request = String::new();
    while !request.contains("\r\n\r\n") && !request.contains("\n\n") {
        // Once the deadline has passed the timeout is zero, and setting it fails.
        client.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let mut piece = [0; 2048];
        let length = client.read(&mut piece)?;
        if length == 0 || request.len() > LONGEST_REQUEST {
            return Err(io::ErrorKind::InvalidData.into());
        }
        request.push_str(&String::from_utf8_lossy(&piece[..length]));
    }
    Ok(request)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_without_a_host_is_loopback() {
        let shown =
            ["9877", ":9877", "0.0.0.0:80", "[::1]:80"].map(|text| address(text).unwrap().to_string());
        assert_eq!(shown, ["127.0.0.1:9877", "127.0.0.1:9877", "0.0.0.0:80", "[::1]:80"]);
        assert!(address("70000").is_err());
    }
}
