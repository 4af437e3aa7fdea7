package conformance

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/rpc"
	"net/url"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

func TestStacks(t *testing.T) {
	t.Parallel()
	t.Run("simulated", func(t *testing.T) {
		runStacks(t, func(t *testing.T) *rig.Rig { return rig.Simulate(t, simdev.MLX5(), rig.Strict) })
	})
	t.Run("shared memory", func(t *testing.T) {
		runStacks(t, func(t *testing.T) *rig.Rig { return rig.Sharing(t, conn.Config{}) })
	})
	t.Run("TCP", func(t *testing.T) {
		runStacks(t, func(t *testing.T) *rig.Rig { return rig.Simulate(t, simdev.MLX5(), conn.Config{Mode: conn.TCPOnly}) })
	})
}

func TestDeviceStacks(t *testing.T) {
	testbed.EachDevice(t, func(t *testing.T, device string) {
		runStacks(t, func(t *testing.T) *rig.Rig { return rig.OnDevice(t, device, rig.Strict) })
	})
}

// runStacks runs the standard library's protocols, and checks what carried them.
func runStacks(t *testing.T, newRig func(*testing.T) *rig.Rig) {
	for _, stack := range []struct {
		name string
		test func(*rig.Rig)
	}{
		{"HTTP keeps a connection alive", httpKeepsAlive},
		{"HTTP moves large bodies", httpMovesLargeBodies},
		{"HTTP cancels", httpCancels},
		{"HTTP shuts down", httpShutsDown},
		{"HTTP times out an idle connection", httpTimesOut},
		{"HTTP answers without reading the body", httpAnswersEarly},
		{"HTTP2 runs 100 streams over TLS", http2RunsStreams},
		{"ReverseProxy relays", reverseProxyRelays},
		{"ReverseProxy switches protocols", reverseProxySwitches},
		{"net rpc calls", rpcCalls},
	} {
		t.Run(stack.name, func(t *testing.T) {
			r := newRig(t)
			stack.test(r)
			for _, p := range []*rig.Party{r.Client, r.Server} {
				// On TCP a write is counted when it returns, which can be after it has arrived.
				var total conn.ConnStats
				testbed.Eventually(t, "bytes are counted", func() bool {
					total = p.Stats().Total
					return total.Eager.Bytes+total.Rendezvous.Bytes+total.TCP.Bytes+total.SharedMemory.Bytes > 0
				})
				assert.Equal(t, r.Want == rig.RDMA, total.Eager.Bytes+total.Rendezvous.Bytes > 0, "%+v", total)
				assert.Equal(t, r.Want == rig.TCP, total.TCP.Bytes > 0, "%+v", total)
				assert.Equal(t, r.Want == rig.SharedMemory, total.SharedMemory.Bytes > 0, "%+v", total)
			}
		})
	}
}

// A site is an HTTP server on a verbline listener, and a client that dials by verbline.
type site struct {
	*httptest.Server
	client   *http.Client
	accepted atomic.Int32
}

type acceptedConnKey struct{}

// connOf returns the connection that a site's request came by.
func connOf(req *http.Request) net.Conn { return req.Context().Value(acceptedConnKey{}).(net.Conn) }

func newSite(r *rig.Rig, handler http.HandlerFunc) *site {
	s := &site{client: &http.Client{Transport: &http.Transport{DialContext: r.Client.DialContext}, Timeout: 2 * testbed.Patience}}
	s.Server = &httptest.Server{Listener: r.Server.ListenOnLoopback(r), Config: &http.Server{
		Handler: handler,
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			s.accepted.Add(1)
			return context.WithValue(ctx, acceptedConnKey{}, c)
		},
	}}
	r.Cleanup(func() {
		s.client.CloseIdleConnections()
		s.Config.Close()
	})
	return s
}

func startSite(r *rig.Rig, handler http.HandlerFunc) *site {
	s := newSite(r, handler)
	s.Start()
	return s
}

// serveBulk takes n bytes of one checked stream, and answers with n of another.
func serveBulk(n int) http.HandlerFunc {
	return func(w http.ResponseWriter, req *http.Request) {
		if err := expectAll(req.Body, 1, n); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		w.Header().Set("Content-Length", fmt.Sprint(n)) // With it, net/http calls ReadFrom.
		_, _ = io.CopyN(w, testbed.NewStream(2), int64(n))
	}
}

func (s *site) postBulk(n int) error {
	req, err := http.NewRequest(http.MethodPost, s.URL, io.LimitReader(testbed.NewStream(1), int64(n)))
	if err != nil {
		return err
	}
	req.ContentLength = int64(n)
	resp, err := s.client.Do(req)
	if err != nil || resp.StatusCode != http.StatusOK {
		_, err = rig.BodyOf(resp, err)
		return err
	}
	defer resp.Body.Close()
	return expectAll(resp.Body, 2, n)
}

// expectAll fails unless r holds just the first n bytes of a stream.
func expectAll(r io.Reader, seed, n int) error {
	got, err := io.Copy(testbed.NewStream(seed), r)
	if err == nil && got != int64(n) {
		err = fmt.Errorf("got %d bytes of %d", got, n)
	}
	return err
}

func httpKeepsAlive(r *rig.Rig) {
	s := startSite(r, rig.ServePath)
	// Otherwise a request may dial while the last one's connection is on its way to the pool.
	s.client.Transport.(*http.Transport).MaxConnsPerHost = 1
	for i := range 50 {
		path := fmt.Sprint("/", i)
		got, err := rig.BodyOf(s.client.Get(s.URL + path))
		require.NoError(r, err)
		require.Equal(r, path, got)
	}
	assert.EqualValues(r, 1, s.accepted.Load())
}

func httpMovesLargeBodies(r *rig.Rig) {
	n := 64 * MiB
	if testing.Short() {
		n = 4 * MiB
	}
	require.NoError(r, startSite(r, serveBulk(n)).postBulk(n))
}

func httpCancels(r *rig.Rig) {
	waiting, ended := make(chan struct{}), make(chan error, 1)
	s := startSite(r, func(w http.ResponseWriter, req *http.Request) {
		switch req.URL.Path {
		case "/wait":
			close(waiting)
			<-req.Context().Done()
			ended <- req.Context().Err()
		case "/endless":
			_, err := io.Copy(w, testbed.NewStream(1))
			ended <- err
		}
	})
	get := func(ctx context.Context, path string) (*http.Response, error) {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, s.URL+path, nil)
		require.NoError(r, err)
		return s.client.Do(req)
	}

	ctx, cancel := context.WithCancel(r.Context())
	go func() { <-waiting; cancel() }()
	_, err := rig.BodyOf(get(ctx, "/wait"))
	require.ErrorIs(r, err, context.Canceled)
	require.ErrorIs(r, rig.Within(r, ended), context.Canceled, "the handler hears of it")

	ctx, cancelBody := context.WithCancel(r.Context())
	defer cancelBody()
	resp, err := get(ctx, "/endless")
	require.NoError(r, err)
	defer resp.Body.Close()
	require.NoError(r, testbed.Expect(resp.Body, 1, 300*KiB))
	cancelBody()
	_, err = io.Copy(io.Discard, resp.Body)
	require.ErrorIs(r, err, context.Canceled)
	require.ErrorAs(r, rig.Within(r, ended), new(*net.OpError), "the handler's write fails")

	_, err = rig.BodyOf(get(r.Context(), "/"))
	require.NoError(r, err)
}

func httpShutsDown(r *rig.Rig) {
	const n = 300 * KiB
	entered, release, closing := make(chan struct{}), make(chan struct{}), make(chan struct{})
	s := startSite(r, func(w http.ResponseWriter, req *http.Request) {
		if req.URL.Path == "/slow" {
			close(entered)
			<-release
			assert.NoError(r, testbed.Send(w, 1, n, n))
		}
	})
	var body string
	slow := rig.Start(func() (err error) { body, err = rig.BodyOf(s.client.Get(s.URL + "/slow")); return err })
	rig.Within(r, entered)
	_, err := rig.BodyOf(s.client.Get(s.URL)) // This leaves an idle connection.
	require.NoError(r, err)

	s.Config.RegisterOnShutdown(func() { close(closing) })
	shutdown := rig.Start(func() error { return s.Config.Shutdown(r.Context()) })
	rig.Within(r, closing)
	testbed.Eventually(r, "only the busy connection is open", func() bool { return len(r.Client.Conns()) == 1 })
	_, err = rig.BodyOf(s.client.Get(s.URL))
	require.Error(r, err)

	close(release)
	require.NoError(r, shutdown())
	assert.Empty(r, r.Server.Conns())
	require.NoError(r, r.Server.Close(), "the program may exit now")
	require.NoError(r, slow())
	require.True(r, body == string(testbed.Bytes(1, n)))
}

func httpTimesOut(r *rig.Rig) {
	s := newSite(r, rig.ServePath)
	s.Config.IdleTimeout = 20 * time.Millisecond
	s.Start()
	for range 2 {
		_, err := rig.BodyOf(s.client.Get(s.URL))
		require.NoError(r, err)
		testbed.Eventually(r, "the client has seen the server hang up", func() bool { return len(r.Client.Conns()) == 0 })
	}
	assert.EqualValues(r, 2, s.accepted.Load())
}

// net/http half-closes here, so that its answer is not lost to a reset.
func httpAnswersEarly(r *rig.Rig) {
	s := startSite(r, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusRequestEntityTooLarge) })
	resp, err := s.client.Post(s.URL, "", testbed.NewStream(1))
	require.NoError(r, err)
	defer resp.Body.Close()
	assert.Equal(r, http.StatusRequestEntityTooLarge, resp.StatusCode)
}

func http2RunsStreams(r *rig.Rig) {
	const streams = 100
	n := 40 * KiB
	if testing.Short() {
		n = 4 * KiB
	}
	var arrived atomic.Int32
	together := make(chan struct{})
	s := newSite(r, func(w http.ResponseWriter, req *http.Request) {
		assert.Equal(r, 2, req.ProtoMajor)
		if req.Method == http.MethodGet {
			info, ok := conn.InfoOf(connOf(req))
			fmt.Fprint(w, ok, info.RDMA)
			return
		}
		// Bodies that wait unread would use up the connection's flow control.
		body, err := io.ReadAll(req.Body)
		assert.NoError(r, err)
		req.Body = io.NopCloser(bytes.NewReader(body))
		if arrived.Add(1) == streams {
			close(together)
		}
		select {
		case <-together:
			serveBulk(n)(w, req)
		case <-req.Context().Done():
		}
	})
	s.EnableHTTP2 = true
	s.StartTLS()
	transport := s.Client().Transport.(*http.Transport)
	transport.DialContext, s.client.Transport = r.Client.DialContext, transport

	got, err := rig.BodyOf(s.client.Get(s.URL))
	require.NoError(r, err)
	assert.Equal(r, fmt.Sprint(true, r.Client.Stats().RDMAConns == 1), got, "InfoOf sees through TLS")

	var posts []func() error
	for range streams {
		posts = append(posts, func() error { return s.postBulk(n) })
	}
	require.NoError(r, rig.All(posts...))
	assert.EqualValues(r, 1, s.accepted.Load())
}

// startReverseProxy has verbline on both of its sides.
func startReverseProxy(r *rig.Rig, backend *site) *site {
	target, err := url.Parse(backend.URL)
	require.NoError(r, err)
	proxy := httputil.NewSingleHostReverseProxy(target)
	proxy.Transport = backend.client.Transport
	return startSite(r, proxy.ServeHTTP)
}

func reverseProxyRelays(r *rig.Rig) {
	const n = MiB
	front := startReverseProxy(r, startSite(r, func(w http.ResponseWriter, req *http.Request) {
		assert.Equal(r, "127.0.0.1", req.Header.Get("X-Forwarded-For"))
		serveBulk(n)(w, req)
	}))
	post := func() error { return front.postBulk(n) }
	require.NoError(r, rig.All(post, post))
}

func reverseProxySwitches(r *rig.Rig) {
	const n = 300 * KiB
	front := startReverseProxy(r, startSite(r, func(w http.ResponseWriter, _ *http.Request) {
		c, _, err := http.NewResponseController(w).Hijack()
		if assert.NoError(r, err) {
			defer c.Close()
			fmt.Fprint(c, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
			_, _ = io.Copy(c, c)
		}
	}))
	c, err := r.Client.Dial(front.Listener.Addr().String())
	require.NoError(r, err)
	require.NoError(r, c.SetDeadline(time.Now().Add(testbed.Patience)))
	fmt.Fprint(c, "GET / HTTP/1.1\r\nHost: front\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
	in := bufio.NewReader(c)
	resp, err := http.ReadResponse(in, nil)
	require.NoError(r, err)
	require.Equal(r, http.StatusSwitchingProtocols, resp.StatusCode)
	require.NoError(r, rig.All(
		func() error { return errors.Join(testbed.Send(c, 1, n, 10*KiB), rig.CloseWrite(c)) },
		func() error { return expectAll(in, 1, n) },
	))
}

// Mirror is a service for net/rpc, which wants it exported.
type Mirror struct{}

func (Mirror) Reflect(in []byte, out *[]byte) error {
	if len(in) == 0 {
		return errors.New("nothing to reflect")
	}
	*out = in
	return nil
}

func rpcCalls(r *rig.Rig) {
	server := rpc.NewServer()
	require.NoError(r, server.Register(Mirror{}))
	dialled, accepted := r.Pair()
	var running sync.WaitGroup
	served := rig.Start(func() error { server.ServeConn(accepted); return nil })

	client := rpc.NewClient(dialled)
	for i := range 20 {
		running.Go(func() {
			var got []byte
			want := testbed.Bytes(i, 1<<i)
			assert.NoError(r, client.Call("Mirror.Reflect", want, &got))
			assert.True(r, bytes.Equal(want, got), "%d bytes", len(want))
		})
	}
	running.Wait()
	assert.Equal(r, rpc.ServerError("nothing to reflect"), client.Call("Mirror.Reflect", []byte{}, new([]byte)))
	require.NoError(r, client.Close())
	require.NoError(r, served())
}
