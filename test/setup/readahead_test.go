package setup

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strconv"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
)

const crampedLimit = 1024

// The crampedServer has few descriptors. Once told to, it runs 16 workers that each
// accept a client, open a file and greet the client. Its arguments are "net" or a
// mode, and the number of listeners, of which the workers serve the last.
var crampedServer = testbed.NewRole("cramped server", func(args []string) error {
	listen := net.Listen
	if args[0] != "net" {
		var cfg conn.Config
		modeErr := cfg.Mode.UnmarshalText([]byte(args[0]))
		transport, err := conn.NewTransport(cfg)
		if err := errors.Join(modeErr, err); err != nil {
			return err
		}
		listen = transport.Listen
	}
	listeners, err := strconv.Atoi(args[1])
	err = errors.Join(err, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: crampedLimit, Max: crampedLimit}))
	var l net.Listener
	for ; listeners > 0 && err == nil; listeners-- {
		l, err = listen("tcp", "127.0.0.1:0")
		if err == nil {
			defer l.Close() // The collector would close all but the last, and free their descriptors.
			fmt.Println(l.Addr())
			_, _ = fmt.Scanln()
		}
	}
	if err != nil {
		return err
	}
	return rig.InParallel(1<<30, 16, func(int) error {
		c, err := l.Accept()
		if err != nil {
			return err
		}
		defer c.Close()
		file, err := os.Open(os.DevNull)
		if err != nil {
			return err
		}
		_, err = io.WriteString(c, "served")
		return errors.Join(err, file.Close())
	})
})

func TestReadingAheadLeavesDescriptorsForTheApplication(t *testing.T) {
	for _, c := range []struct {
		server             string
		listeners, clients int
	}{{"net", 1, 2000}, {"auto", 1, 2000}, {"tcp", 1, 2000}, {"tcp", 8, 200}} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			server := crampedServer.Start(t, c.server, strconv.Itoa(c.listeners))
			clients, before := make([]net.Conn, c.clients), 0
			for listener := range c.listeners {
				address := server.Line()
				if listener == 0 {
					before = testbed.UsageOf(t, server.Pid).Descriptors
				}
				for i := range clients {
					clients[i] = dialPlain(t, address)
				}
				taken := testbed.UsageOf(t, server.Pid).Descriptors - before
				assert.LessOrEqual(t, taken, crampedLimit/8*min(c.listeners, 2)+2*c.listeners)
				server.Say("")
			}
			for _, client := range clients {
				require.NoError(t, ask(client, "", "served"))
			}
		})
	}
}

// A gatedListener accepts nothing until it is opened.
type gatedListener struct {
	net.Listener
	open chan struct{}
}

func (l gatedListener) Accept() (net.Conn, error) {
	<-l.open
	return l.Listener.Accept()
}

// The old client is taken from the kernel after the new one, but its wait is over by then.
func TestTimeInTheKernelsQueueCountsTowardsTheWait(t *testing.T) {
	t.Parallel()
	const wait = 2 * time.Second
	server := rig.Simulate(t, simdev.MLX5(), conn.Config{HelloWait: wait}).Server
	inner := gatedListener{rig.ListenPlain(t), make(chan struct{})}
	gated, err := server.Upgrade(inner)
	require.NoError(t, err)
	prompt, order := server.ListenOnLoopback(t), make(chan string, 2)
	serveEach(t, gated, func(net.Conn) { order <- "old" })
	serveEach(t, prompt, func(net.Conn) { order <- "new" })

	dialPlain(t, gated.Addr().String())
	time.Sleep(wait)
	dialPlain(t, prompt.Addr().String())
	time.Sleep(wait / 20)
	close(inner.open)
	assert.Equal(t, "old", rig.Within(t, order))
}

// An exhaustedListener is out of descriptors while it is told to be.
type exhaustedListener struct {
	net.Listener
	exhausted atomic.Bool
	failures  atomic.Int32
}

func (l *exhaustedListener) Accept() (net.Conn, error) {
	if l.exhausted.Load() {
		l.failures.Add(1)
		return nil, &net.OpError{Op: "accept", Err: os.NewSyscallError("accept4", syscall.EMFILE)}
	}
	return l.Listener.Accept()
}

func TestAcceptReportsAShortageOnlyWhileItLasts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sockets := testbed.NewSocketListener()
		inner := &exhaustedListener{Listener: sockets}
		l, err := rig.Simulate(t, simdev.MLX5(), conn.Config{}).Server.Upgrade(inner)
		require.NoError(t, err)
		synctest.Wait()
		inner.exhausted.Store(true)
		sockets.Dial(0)
		_, err = l.Accept()
		require.NoError(t, err, "a client that has been taken comes before the error")
		_, err = l.Accept()
		require.ErrorIs(t, err, syscall.EMFILE)

		inner.failures.Store(0)
		time.Sleep(10 * time.Second)
		assert.Less(t, inner.failures.Load(), int32(120))

		inner.exhausted.Store(false)
		go sockets.Dial(0)
		_, err = l.Accept()
		require.NoError(t, err)
	})
}
