// Package conformance tests the promise that a connection behaves the same whatever
// carries it. A stream is a real net.Conn, on which net/http, crypto/tls and
// net/rpc work as they do on TCP. Messages, buffers and windows keep their
// contracts on every link.
//
// TestConformance and TestMessageConformance each run a list of promises on a list
// of media. A new kind of link joins both with one line in commonMedia.
package conformance
