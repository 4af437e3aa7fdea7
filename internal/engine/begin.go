package engine

import (
	"github.com/verbline/verbline/internal/due"
	"github.com/verbline/verbline/internal/link"
)

// holdSocket leaves the socket to a handshake, which counts as its writer until Begin.
func (e *Engine) holdSocket() {
	e.writingSocket = true
	e.workers++
}

// Begin gives a pending engine its socket, and the result of the handshake: a link, which
// it takes over, or none, or an error that ends the connection.
func (e *Engine) Begin(l link.Polled, err error) {
	if err != nil {
		e.locked(func() { e.stream.Fail(err) })
	}
	e.Rejoin(l)

	e.mu.Lock()
	e.startWorker(e.readSocket)
	e.writingSocket = false
	e.startSocketWriter()
	e.due.Mark(due.Transmit)
	e.endWorker()
}
