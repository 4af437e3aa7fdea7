package bench

import (
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"net/netip"
	"slices"
)

// connectMessages puts a message connection beside each of the rank's streams. All
// ranks go from their lowest peer up, so none waits for one that waits for it.
func (r *rank) connectMessages() error {
	for _, l := range slices.Concat(r.links...) {
		connect := l.acceptMessages
		if l.peer < r.id {
			connect = l.dialMessages
		}
		if err := connect(); err != nil {
			return l.giveUp(fmt.Errorf("making a message connection: %w", err))
		}
	}
	return nil
}

func (l *link) acceptMessages() error {
	r := l.rank
	listener, err := r.transport.ListenMessages("tcp", onPort(l.conn.LocalAddr(), 0))
	if err != nil {
		return err
	}
	defer listener.Close()
	defer context.AfterFunc(r.ctx, func() { _ = listener.Close() })()

	own := invite{addressOf(listener.Addr()).Port(), rand.Text()}
	if err := l.sendControl(message{Invite: &own}); err != nil {
		return err
	}
	// Wait for the peer's word first: Accept would not notice if it had failed or gone.
	if _, err := l.receiveInvite(); err != nil {
		return err
	}
	l.messages, err = listener.Accept()
	if err != nil {
		return l.explain(err)
	}
	token := make([]byte, len(own.Token))
	if err := l.read(token); err != nil {
		return err
	}
	if string(token) != own.Token {
		return l.explain(errOutOfStep)
	}
	return nil
}

func (l *link) dialMessages() error {
	r := l.rank
	theirs, err := l.receiveInvite()
	if err != nil {
		return err
	}
	l.messages, err = r.transport.DialMessages(r.ctx, "tcp", onPort(l.conn.RemoteAddr(), theirs.Port))
	if err != nil {
		return l.explain(err)
	}
	if err := l.write([]byte(theirs.Token)); err != nil {
		return err
	}
	return l.sendControl(message{Invite: theirs})
}

func (l *link) receiveInvite() (*invite, error) {
	m, err := l.receiveControl()
	if err == nil && m.Invite == nil {
		err = l.explain(errOutOfStep)
	}
	return m.Invite, err
}

// onPort returns the address of another port on a's host.
func onPort(a net.Addr, port uint16) string {
	return netip.AddrPortFrom(addressOf(a).Addr(), port).String()
}
