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

// A door greets a listener's connections side by side, so that a silent one
// holds nobody up.
type door struct {
	joins, attaches chan arrival
	ctx             context.Context // ends with the reason why the door closed
	stop            context.CancelCauseFunc
	running         sync.WaitGroup
}

// openDoor owns l. It calls stranger for a peer that speaks something else, but
// not for one that just comes and goes, as a check of the path does.
func openDoor(ctx context.Context, l net.Listener, stranger func(net.Addr, error)) *door {
	d := &door{joins: make(chan arrival), attaches: make(chan arrival)}
	d.ctx, d.stop = context.WithCancelCause(ctx)
	d.running.Go(func() {
		<-d.ctx.Done()
		_ = l.Close()
	})
	d.running.Go(func() {
		for {
			c, err := l.Accept()
			if errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) {
				time.Sleep(50 * time.Millisecond) // The run that holds them all will fail, and let go.
				continue
			} else if err != nil {
				d.stop(err)
				return
			}
			d.running.Go(func() {
				if err := d.admit(c); err != nil {
					_ = c.Close()
					if !errors.Is(err, errGone) {
						stranger(c.RemoteAddr(), err)
					}
				}
			})
		}
	})
	return d
}

func (d *door) close() {
	d.stop(net.ErrClosed)
	d.running.Wait()
}

var errGone = errors.New("the connection ended before it asked for anything")

// admit hands c on, unless it returns an error.
func (d *door) admit(c net.Conn) error {
	_ = c.SetDeadline(time.Now().Add(greetingTime))
	stop := context.AfterFunc(d.ctx, func() { interrupt(c) })
	defer stop()
	m, err := greetClient(c)
	if _, ended := err.(net.Error); ended || errors.Is(err, io.EOF) { //nolint:errorlint // A net.Conn's errors are never wrapped.
		return errGone
	} else if err != nil {
		return err
	}
	_ = c.SetDeadline(time.Time{})

	queue := d.joins
	if m.Attach != nil {
		queue = d.attaches
	} else if m.Join == nil {
		return errOutOfStep
	}
	select {
	case queue <- arrival{c, m}:
		return nil
	case <-d.ctx.Done():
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
func (r *rank) acceptLinks(d *door, run string) error {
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
		case a := <-d.attaches:
			if !owed[*a.Attach] { // left over from an earlier run
				_ = a.conn.Close()
				continue
			}
			delete(owed, *a.Attach)
			r.adopt(a.conn, a.Attach.Rank, a.Attach.Lane)
		case <-r.ctx.Done():
			return fmt.Errorf("waiting for %d more connections: %w", len(owed), context.Cause(r.ctx))
		}
	}
	return nil
}
