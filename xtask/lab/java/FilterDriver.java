import com.google.gson.JsonElement;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.rocketmq.common.message.MessageDecoder;
import org.apache.rocketmq.filter.expression.EvaluationContext;
import org.apache.rocketmq.filter.expression.Expression;
import org.apache.rocketmq.filter.expression.MQFilterException;
import org.apache.rocketmq.filter.parser.SelectorParser;

/** Runs RocketMQ's SQL92 selector evaluator. Each of `messages` is a string of encoded message properties. */
final class FilterDriver extends Driver {
    private record Context(Map<String, String> properties) implements EvaluationContext {
        @Override
        public Object get(String name) {
            return properties.get(name);
        }

        @Override
        public Map<String, Object> keyValues() {
            return new HashMap<>(properties);
        }
    }

    static void main(String[] arguments) throws Exception {
        new FilterDriver().serve();
    }

    /** Evaluates `expression` as a broker does. Returns T for true, E for an exception, F for any other result. */
    private static char evaluateSelector(Expression expression, byte[] encodedProperties) {
        try {
            var properties = MessageDecoder.string2messageProperties(new String(encodedProperties, StandardCharsets.UTF_8));
            return Boolean.TRUE.equals(expression.evaluate(new Context(properties))) ? 'T' : 'F';
        } catch (Exception _) {
            return 'E';
        }
    }

    @Override
    Object run(String operation, Args args) throws Exception {
        byte[][] messages = args.getList("messages").stream().map(JsonElement::getAsString).map(text -> text.getBytes(StandardCharsets.UTF_8)).toArray(byte[][]::new);
        List<String> results = new ArrayList<>();
        for (String text : args.getStrings("expression")) {
            Expression expression;
            try {
                expression = SelectorParser.parse(text);
            } catch (MQFilterException parseError) {
                results.add("refused");
                continue;
            }
            StringBuilder verdicts = new StringBuilder();
            long matchCount = 0;
            long startNanos = System.nanoTime();
            for (int round = 0; round < args.getInt("rounds", 1); round++) {
                for (byte[] message : messages) {
                    char verdict = evaluateSelector(expression, message);
                    matchCount += verdict == 'T' ? 1 : 0;
                    if (round == 0) {
                        verdicts.append(verdict);
                    }
                }
            }
            results.add(operation.equals("time") ? verdicts + " " + matchCount + " " + (System.nanoTime() - startNanos) : verdicts.toString());
        }
        return results;
    }
}
