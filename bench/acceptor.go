package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"
	"time"
)

// greetingTime is how long a new connection has to say what it wants.
const greetingTime = 30 * time.Second

// An arrival is a connection, with its first message.
type arrival struct {
	conn net.Conn
	message
}

// An acceptor takes a listener's connections and reads their first messages. It does
// so concurrently, so that a silent connection holds nobody up.
type acceptor struct {
	joins, attaches chan arrival
	ctx             context.Context // Its cause says why the acceptor stopped.
	stop            context.CancelCauseFunc
	running         sync.WaitGroup
}

// startAcceptor takes over l. It calls onStranger for a peer that speaks another
// protocol, but not for one that only connects and leaves, as the doctor does.
func startAcceptor(ctx context.Context, l net.Listener, onStranger func(net.Addr, error)) *acceptor {
	a := &acceptor{joins: make(chan arrival), attaches: make(chan arrival)}
	a.ctx, a.stop = context.WithCancelCause(ctx)
	a.running.Go(func() {
		<-a.ctx.Done()
		_ = l.Close()
	})
	a.running.Go(func() {
		for {
			c, err := l.Accept()
			if errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) {
				time.Sleep(50 * time.Millisecond) // The run that holds the descriptors will fail, and free them.
				continue
			}
			if err != nil {
				a.stop(err)
				return
			}
			a.running.Go(func() {
				if err := a.admit(c); err != nil {
					_ = c.Close()
					if !errors.Is(err, errGone) {
						onStranger(c.RemoteAddr(), err)
					}
				}
			})
		}
	})
	return a
}

func (a *acceptor) close() {
	a.stop(net.ErrClosed)
	a.running.Wait()
}

var errGone = errors.New("the connection ended before it asked for anything")

// admit greets c and passes it to joins or attaches. After an error the caller
// must close c.
func (a *acceptor) admit(c net.Conn) error {
	_ = c.SetDeadline(time.Now().Add(greetingTime))
	stop := context.AfterFunc(a.ctx, func() { interrupt(c) })
	defer stop()
	m, err := greetClient(c)
	if _, ended := err.(net.Error); ended || errors.Is(err, io.EOF) { //nolint:errorlint // A net.Conn's errors are never wrapped.
		return errGone
	}
	if err != nil {
		return err
	}
	_ = c.SetDeadline(time.Time{})

	queue := a.joins
	if m.Attach != nil {
		queue = a.attaches
	} else if m.Join == nil {
		return errOutOfStep
	}
	select {
	case queue <- arrival{c, m}:
		return nil
	case <-a.ctx.Done():
		return errGone
	}
}

func greetClient(c net.Conn) (message, error) {
	theirs, err := readGreeting(c, clientGreeting)
	if err != nil {
		return message{}, err
	}
	if err := writeGreeting(c, listenerGreeting); err != nil {
		return message{}, err
	}
	if theirs != version {
		return message{}, versionError(theirs)
	}
	return readMessage(c)
}

// acceptLinks takes the connections that higher ranks still owe r.
func (r *rank) acceptLinks(a *acceptor, run string) error {
	owed := map[attach]bool{}
	for high := r.id + 1; high < r.plan.Ranks; high++ {
		for lane := range r.plan.Connections {
			if r.linked(high, r.id) && (r.id != 0 || lane != 0) {
				owed[attach{run, high, lane}] = true
			}
		}
	}
	for len(owed) > 0 {
		select {
		case next := <-a.attaches:
			if !owed[*next.Attach] { // It is left over from an earlier run.
				_ = next.conn.Close()
				continue
			}
			delete(owed, *next.Attach)
			r.adopt(next.conn, next.Attach.Rank, next.Attach.Lane)
		case <-r.ctx.Done():
			return fmt.Errorf("waiting for %d more connections: %w", len(owed), context.Cause(r.ctx))
		}
	}
	return nil
}
