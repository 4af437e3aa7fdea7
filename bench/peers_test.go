package bench

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
)

func TestListenerOutlivesVisitorsThatWantNoBenchmark(t *testing.T) {
	r := newRig(t, onTCP, nil)
	r.dial() // stays silent
	r.dial().Close()
	r.requireServing()
	require.NoError(t, (<-r.visits).Err, "neither is worth a line in the log")

	_, err := io.WriteString(r.dial(), "GET / HTTP/1.1\r\n\r\n")
	require.NoError(t, err)
	require.ErrorIs(t, (<-r.visits).Err, errNotBenchmark)
	r.requireServing()
}

func TestListenerOutlivesAClientThatLeavesInMidRun(t *testing.T) {
	r := newRig(t, onTCP, nil)
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	err := Run(ctx, r.address, Plan{Benchmark: "bibw", Iterations: 5}, transports(t, onTCP, 1), func(Row) error {
		leave()
		return nil
	})
	require.ErrorIs(t, err, context.Canceled)
	require.ErrorContains(t, (<-r.visits).Err, "rank 1 at 127.0.0.1")
	r.requireServing()
}

func TestListenerTellsAnotherVersionItsOwn(t *testing.T) {
	r := newRig(t, onTCP, nil)
	c := r.dial()
	_, err := io.WriteString(c, "bench-client 2\r\n")
	require.NoError(t, err)
	reply, err := io.ReadAll(c)
	require.NoError(t, err)
	require.Equal(t, "bench-listener 1\r\n", string(reply))
	require.ErrorContains(t, (<-r.visits).Err, `version "2"`)
}

func TestListenerRefusesPlansThatItCannotFollow(t *testing.T) {
	r := newRig(t, onTCP, nil)
	for plan, want := range map[string]string{
		`{"benchmark":"gather"}`:                     `"gather" is not a benchmark`,
		`{"benchmark":"bw","stride":8}`:              `unknown field "stride"`,
		`{"benchmark":"bw","max_size":2000000000}`:   "must not exceed 1 GiB",
		`{"benchmark":"get-bw","max_size":33554432}`: "must not exceed 1 GiB",
		`{"benchmark":"bw","scattered":true}`:        "no pieces to scatter",
		`{"benchmark":"bw","api":"verbs"}`:           "not on RDMA",
	} {
		c := r.joinByHand(plan)
		m, err := readMessage(c)
		if m.Start != nil {
			_, err = readMessage(c)
		}
		require.ErrorContains(t, err, want)
	}
	r.requireServing()
}

func TestClientExplainsAWrongServer(t *testing.T) {
	for want, serve := range map[string]func(net.Conn){
		"not a verbline benchmark": func(c net.Conn) { _, _ = io.Copy(c, c) },
		"no greeting in 300ms":     func(net.Conn) {},
		`version "7"`:              func(c net.Conn) { _, _ = io.WriteString(c, "bench-listener 7\r\n") },
		"busy with another client": func(c net.Conn) { _ = writeGreeting(c, listenerGreeting) },
		"does not allow here":      func(c net.Conn) { _, _ = io.WriteString(c, "bench-listener 1\r\n\x00\x00\x00\x02{}") },
	} {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		go func() {
			defer l.Close()
			if c, err := l.Accept(); err == nil {
				defer c.Close()
				serve(c)
				_, _ = io.Copy(io.Discard, c)
			}
		}()
		r := rig{t: t, config: onTCP, address: l.Addr().String()}
		_, err = r.run(Plan{Benchmark: "pingpong", Timeout: 300 * time.Millisecond})
		require.ErrorContains(t, err, want)
		require.ErrorContains(t, err, "the listener at "+r.address)
	}
}

func TestEveryBenchmarkEndsWhenAConnectionDies(t *testing.T) {
	for _, b := range benchmarksOn(Stream) {
		r := newRig(t, onTCP, onPayload(func(c net.Conn, _ []byte) { c.Close() }))
		_, err := r.run(brief(b, Stream, payload, payload))
		require.ErrorContains(t, err, " at 127.0.0.1:", b.Name)
		require.NotErrorIs(t, err, errStalled, b.Name)
		r.requireServing()
	}
}

func TestFrozenPeerTimesOut(t *testing.T) {
	r := newRig(t, onTCP, onPayload(func(net.Conn, []byte) { <-t.Context().Done() }))
	_, err := r.run(Plan{Benchmark: "pingpong", MinSize: payload, Timeout: 500 * time.Millisecond})
	require.ErrorContains(t, err, "the listener at "+r.address+": no progress for 500ms")
}

func TestMissingRanksAreCounted(t *testing.T) {
	r := newRig(t, onTCP, nil)
	_, err := r.join(t.Context(), Plan{Benchmark: "reduce", Ranks: 5, Timeout: 500 * time.Millisecond}, transports(t, onTCP, 1))
	require.ErrorContains(t, err, "only 2 of 5 ranks")
	r.requireServing()
}

func TestRanksMustAgreeAndStay(t *testing.T) {
	r := newRig(t, onTCP, nil)
	type refusal struct {
		which int
		err   error
	}
	refusals := make(chan refusal, 2)
	ranks := []net.Conn{r.joinByHand(`{"benchmark":"reduce","ranks":3}`), r.joinByHand(`{"benchmark":"reduce","ranks":4}`)}
	for i, c := range ranks {
		go func() {
			_, err := readMessage(c)
			refusals <- refusal{i, err}
		}()
	}
	later := <-refusals
	require.ErrorContains(t, later.err, "other ranks are waiting with different settings")
	<-r.visits

	ranks[1-later.which].Close()
	require.ErrorContains(t, (<-r.visits).Err, "left before the run began")
	r.requireServing()
}

// A change that breaks this test needs a new version of the protocol.
func TestVersionOneOnTheWire(t *testing.T) {
	c := newRig(t, onTCP, nil).dial()
	send := func(s string) {
		_, err := io.WriteString(c, s)
		require.NoError(t, err)
	}
	next := func(n int) string {
		p := make([]byte, n)
		_, err := io.ReadFull(c, p)
		require.NoError(t, err)
		return string(p)
	}
	frame := func(s string) string { return string([]byte{0, 0, byte(len(s) >> 8), byte(len(s))}) + s }
	nextFrame := func() string {
		head := next(4)
		return next(int(head[2])<<8 | int(head[3]))
	}
	barrier := func() {
		send("\x00")
		require.Equal(t, "\x00", next(1))
	}

	send("bench-client 1\r\n")
	require.Equal(t, "bench-listener 1\r\n", next(18))
	send(frame(`{"join":{"plan":{"benchmark":"pingpong","api":"stream","min_size":10,"max_size":10,"iterations":1,"warmup":-1,` +
		`"time_limit_ns":-1,"timeout_ns":30000000000,"window":1,"connections":1,"ranks":2,"check":true},"later":1}}`))
	require.Regexp(t, `^{"start":{"run":"\w+","rank":1,"addresses":\["","127.0.0.1:0"\]}}$`, nextFrame())
	require.JSONEq(t, `{"round":{"size":10,"warmup":0,"iterations":1}}`, nextFrame())
	barrier()
	send("\xea\x0c\x32\x5a\xb1\x51\xb7\xc7\xff\x88")
	require.Equal(t, "\xb1\xa3\x47\x21\xbf\x37\x44\xb9\xc6\x1f", next(10))
	barrier()
	send(frame(`{"report":{"clocks":1,"mean_ns":5,"median_ns":6,"p99_ns":7,"elapsed_ns":8,"counters":{"eager_bytes":9},"on_tcp":1,"failovers":1}}`))

	var m struct {
		Result struct {
			Total    map[string]json.RawMessage
			Failover bool
		}
	}
	require.NoError(t, json.Unmarshal([]byte(nextFrame()), &m))
	for field, want := range map[string]string{"clocks": "1", "mean_ns": "5", "median_ns": "6", "p99_ns": "7", "on_tcp": "2"} {
		require.Equal(t, want, string(m.Result.Total[field]), field)
	}
	require.Contains(t, string(m.Result.Total["counters"]), `"eager_bytes":9`)
	require.True(t, m.Result.Failover)
	require.JSONEq(t, `{"done":true}`, nextFrame())
}

// A crowded listener runs out of descriptors once.
type crowded struct {
	net.Listener
	failed atomic.Bool
}

func (l *crowded) Accept() (net.Conn, error) {
	if !l.failed.Swap(true) {
		return nil, &net.OpError{Op: "accept", Net: "tcp", Err: os.NewSyscallError("accept4", syscall.EMFILE)}
	}
	return l.Listener.Accept()
}

func TestListenerOutlivesAShortageOfDescriptors(t *testing.T) {
	transport := transports(t, conn.Config{Mode: conn.TCPOnly}, 1)[0]
	inner, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	l, err := transport.Upgrade(&crowded{Listener: inner})
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, Serve(ctx, transport, l, func(Visit) {}), context.DeadlineExceeded)
}
