import static java.nio.charset.StandardCharsets.UTF_8;

import jakarta.mail.MessagingException;
import jakarta.mail.Session;
import jakarta.mail.internet.MimeMessage;
import java.io.IOException;
import java.io.InputStream;
import java.net.InetAddress;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Properties;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.CopyOnWriteArrayList;
import javax.net.ssl.SSLContext;
import org.subethamail.smtp.AuthenticationHandler;
import org.subethamail.smtp.AuthenticationHandlerFactory;
import org.subethamail.smtp.MessageContext;
import org.subethamail.smtp.MessageHandler;
import org.subethamail.smtp.RejectException;
import org.subethamail.smtp.auth.EasyAuthenticationHandlerFactory;
import org.subethamail.smtp.auth.LoginFailedException;
import org.subethamail.smtp.server.SMTPServer;

/**
 * A SubEthaSMTP server that records each mail, decoded by Jakarta Mail. It rejects recipients that begin with "refused"
 * (550), and greylists recipients that begin with "grey" on their first attempt (451).
 */
final class MailDriver extends Driver {
    private final List<Map<String, Object>> mails = new CopyOnWriteArrayList<>();
    private final List<String> logins = new CopyOnWriteArrayList<>();
    private final Set<String> greylistedAddresses = ConcurrentHashMap.newKeySet();

    static void main(String[] arguments) throws Exception {
        new MailDriver().serve();
    }

    @Override
    Object run(String operation, Args args) {
        return operation.equals("logins") ? logins : mails;
    }

    @Override
    AutoCloseable consume(Args args, Work work) throws Exception {
        var builder = SMTPServer.port(args.getInt("port", 0)).bindAddress(InetAddress.getLoopbackAddress()).hostName("localhost");
        builder.messageHandlerFactory(RecordingHandler::new);
        switch (args.text("mode", "plain")) {
            case "implicit" -> builder.serverSocketFactory(SSLContext.getDefault());
            case "starttls" -> builder.startTlsSocketFactory(SSLContext.getDefault(), false).enableTLS().requireTLS();
            default -> builder.hideTLS();
        }
        if (args.has("password")) {
            builder.requireAuth().authenticationHandlerFactory(new EasyAuthenticationHandlerFactory((user, password, context) -> {
                logins.add(user);
                if (!password.equals(args.text("password"))) {
                    throw new LoginFailedException();
                }
            }));
        }
        if (args.has("token")) {
            builder.requireAuth().authenticationHandlerFactory(new AuthenticationHandlerFactory() {
                @Override
                public List<String> getAuthenticationMechanisms() {
                    return List.of("XOAUTH2");
                }

                @Override
                public AuthenticationHandler create() {
                    return new Xoauth2Handler(args.text("username"), args.text("token"));
                }
            });
        }
        SMTPServer server = builder.build();
        server.start();
        return server::stop;
    }

    /** Accepts the initial response of XOAUTH2 if it has exactly this username and bearer token. */
    private record Xoauth2Handler(String username, String token) implements AuthenticationHandler {
        @Override
        public Optional<String> auth(String clientInput, MessageContext context) throws RejectException {
            String response = "user=" + username + "\1auth=Bearer " + token + "\1\1";
            if (!clientInput.equals("AUTH XOAUTH2 " + Base64.getEncoder().encodeToString(response.getBytes(UTF_8)))) {
                throw new RejectException(535, "5.7.3 Authentication unsuccessful");
            }
            return Optional.empty();
        }

        @Override
        public Object getIdentity() {
            return username;
        }
    }

    private final class RecordingHandler implements MessageHandler {
        private String recipientAddress = "";

        RecordingHandler(MessageContext context) { }

        @Override
        public void from(String sender) { }

        @Override
        public void recipient(String address) throws RejectException {
            if (address.startsWith("refused")) {
                throw new RejectException(550, "no such user");
            } else if (address.startsWith("grey") && greylistedAddresses.add(address)) {
                throw new RejectException(451, "try again later");
            }
            recipientAddress = address;
        }

        @Override
        public String data(InputStream data) throws IOException {
            try {
                MimeMessage mail = new MimeMessage(Session.getInstance(new Properties()), data);
                mails.add(Map.of("to", recipientAddress, "subject", mail.getSubject(), "body", mail.getContent().toString(), "id", mail.getMessageID()));
                return null;
            } catch (MessagingException parseError) {
                throw new IOException(parseError);
            }
        }

        @Override
        public void done() { }
    }
}
